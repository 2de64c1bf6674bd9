"""Held-out striped patches pasted into photos: where do the maps light up? And discovery."""

import numpy as np
import torch
from PIL import Image

import captum_vtcav as vt
from tests.benchmarks.common import arguments, class_files, pretrained, texture_cavs

options = arguments(__doc__, ["resnet50", "convnext", "vit"])
data = options.data
stripes = sorted((data / "concepts" / "striped").iterdir())
photos = sorted((data / "random").iterdir())
negatives = photos[:119]


def pasted(patches, backgrounds, side):
    rng, images, boxes = np.random.default_rng(0), [], []
    for patch, background in zip(patches, backgrounds, strict=True):
        left, top = rng.integers(20, 220 - side, 2).tolist()
        images.append(Image.open(background).convert("RGB"))
        images[-1].paste(Image.open(patch).resize((side, side)), (left, top))
        boxes.append((left, top, left + side, top + side))
    return vt.Regions(images, boxes=boxes)


def localise(name, examples, regions, layers=None):
    model, transform = pretrained(name)
    cavs = vt.fit_cavs(model, layers, {"striped": examples}, negatives, transform, progress=False)
    return vt.concept_localisation(model, cavs, "striped", regions, None, transform, progress=False)


for name in options.models:
    result = localise(name, stripes[:40], pasted(stripes[40:], photos[-20:], 96))
    print(name, result.to_frame().assign(ratio=result.inside / result.outside).round(3), sep="\n")

small, test = pasted(stripes[:40], photos[119:159], 56), pasted(stripes[40:], photos[-20:], 56)
for label, examples in ("masked", small), ("unmasked", small.images):
    print(label, localise("resnet18", examples, test, ["layer2.1", "layer3.1", "layer4.1"]))

model, transform = pretrained("resnet18")
cavs = texture_cavs(data, "resnet18", ["layer3.1"], progress=False)
for folder, texture in ("zebra", "striped"), ("honeycomb", "honeycombed"):
    cosines = []
    for seed in range(3):
        found = vt.discover_concepts(
            model,
            "layer3.1",
            class_files(data, folder),
            photos,
            transform=transform,
            seed=seed,
            progress=False,
        )
        directions = torch.stack([cav.direction for cav in found.at("layer3.1")])
        cosine = torch.cosine_similarity(directions, cavs["layer3.1", texture].direction[None])
        cosines.append(
            f"{cosine.max():.2f} (rank {cosine.argmax() + 1}, coverage {found.coverage:.2f})"
        )
    print(folder, texture, *cosines)
