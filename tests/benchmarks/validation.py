"""The Visual-TCAV paper's checks at the last layer of pretrained models, and our p-value's."""

import warnings

import pandas as pd
import torch

import captum_vtcav as vt
from tests.benchmarks.common import (
    CLASSES,
    CONCEPTS,
    PAPER_MODELS,
    arguments,
    class_files,
    load,
    pretrained,
    texture_cavs,
)

options = arguments(__doc__, PAPER_MODELS, images=30, random_concepts=200)
data = options.data
LAST = {"resnet50": "layer4.2", "inception_v3": "Mixed_7c", "vgg16": "features.29"}

for name in options.models:
    model, transform = pretrained(name)
    cavs = texture_cavs(data, name, [LAST[name]], progress=False)
    rows = {}
    for folder, target in CLASSES.items():
        files = class_files(data, folder)[: options.images]
        result = vt.concept_deletion(model, cavs, files, target, transform, progress=False)
        rows[folder] = [*result.attributions.mean(0).tolist(), result.rank_agreement]
    table = pd.DataFrame(rows, [*CONCEPTS, "rank agreement"]).T
    print(
        name,
        table.round(3).to_string(),
        f"mean rank agreement {table['rank agreement'].mean():.2f}",
        sep="\n",
    )
    sources = (
        data / "concepts" / "striped",
        data / "random",
        class_files(data, "zebra")[: options.images],
    )
    stability = vt.concept_stability(model, LAST[name], *sources, 340, transform, progress=False)
    print(stability, flush=True)

# Pooled features stand in for the model, so that hundreds of fits need one pass over the photos.
model, transform = pretrained("resnet50")
with torch.no_grad():
    photos = load(sorted((data / "random").iterdir()), transform)
    features = torch.cat([model.forward_features(batch) for batch in photos.split(8)])
pooled = features.mean((2, 3), keepdim=True).expand(-1, -1, 1, 2)
identity = torch.nn.Sequential(torch.nn.Identity())
generator, significant = torch.Generator().manual_seed(0), 0
warnings.simplefilter("ignore", vt.ConceptWarning)
for _ in range(options.random_concepts):
    drawn = pooled[torch.randperm(len(pooled), generator=generator)]
    cavs = vt.fit_cavs(
        identity, "0", {"random": drawn[:30]}, drawn[30:], layout=vt.Layout(channels_last=False)
    )
    significant += cavs["0", "random"].p_value <= 0.05
print(f"{significant} of {options.random_concepts} random concepts have p <= 0.05")
