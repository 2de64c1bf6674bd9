"""The tag experiment: do explanations follow a shortcut whose strength is known?

The ground truth is a model's accuracy on wrongly tagged images of a class. The headline figure is
Spearman's rho with it over one seed's five models and three classes, averaged over the seeds.
"""

import argparse
import tempfile
import warnings

import pandas as pd
import torch
from captum.attr import IntegratedGradients, LayerAttribution, LayerGradCam
from captum.concept import TCAV, Concept
from torch.utils.data import DataLoader

import captum_vtcav as vt
from captum_vtcav.demo import tags

LAYER = tags.LAYERS[-1]
SHARES = 0, 0.25, 0.5, 0.75, 1


def captum_tcav(model, examples, negatives, images, target):
    pair = [Concept(i, str(i), DataLoader(x, 60)) for i, x in enumerate((examples, negatives))]
    with tempfile.TemporaryDirectory() as folder:
        scores = TCAV(model, [LAYER], save_path=folder).interpret(images, [pair], target)
    return float(scores["0-1"][LAYER]["sign_count"][0])


def share_inside(maps, masks):
    maps = LayerAttribution.interpolate(maps.sum(1, keepdim=True), tags.SIDE, "bilinear")[
        :, 0
    ].relu()
    return float(((maps * masks).sum((1, 2)) / maps.sum((1, 2)).clamp_min(1e-12)).mean())


def measure(model, cavs, examples, negatives, shape, seed):
    test, tag = tags.wrongly_tagged(shape, seed=seed), (shape + 1) % 3
    row = {"accuracy": float((model(test.images).argmax(1) == shape).float().mean())}
    for part, name, target, masks in [
        ("entity", tags.CLASSES[shape], shape, test.shape_masks),
        ("tag", tags.TAGS[tag], tag, test.tag_masks),
    ]:
        ours = vt.VisualTCAV(model, cavs.select([LAYER], [name]))
        row[f"Visual-TCAV, {part}"] = float(ours.explain_global(test.images, target).mean)
        row[f"TCAV, {part}"] = captum_tcav(
            model, examples[name], negatives[name], test.images, target
        )
        cam = LayerGradCam(model, model.get_submodule(LAYER)).attribute(test.images, target)
        row[f"Grad-CAM, {part}"] = share_inside(cam.detach(), masks)
        pixels = IntegratedGradients(model).attribute(test.images[:50], target=target, n_steps=20)
        row[f"Integrated Gradients, {part}"] = share_inside(pixels.float(), masks[:50])
    return row


def normalisation_rows(model, examples, negatives, seed):
    for normalisation in "chmean", "max", "mean", "minmax":
        cavs = vt.fit_cavs(model, tags.LAYERS, examples, negatives, normalisation=normalisation)
        for tag, name in enumerate(tags.TAGS):
            marked, blank = (tags.draw([tag] * 200, [t] * 200, 3000 + seed) for t in (tag, None))
            regions = vt.Regions(marked.images, marked.tag_masks)
            table = vt.concept_localisation(model, cavs, name, regions, blank.images).to_frame()
            means = table[["balanced_mse", "soft_iou", "on_negatives"]].mean()
            yield {"tag": name, "normalisation": normalisation, **means}


def discovery_rows(model, seed):
    """For each class, how well the top discovered concept's map matches the tag."""
    for shape, name in enumerate(tags.TAGS):
        own, test = (tags.draw([shape] * 100, [shape] * 100, 4000 + seed + i) for i in (0, 50))
        backgrounds = tags.draw([None] * 100, [None] * 100, 5000 + seed).images
        found = vt.discover_concepts(model, tags.LAYERS[0], own.images, backgrounds)
        regions = vt.Regions(test.images, test.tag_masks)
        result = vt.concept_localisation(model, found, "concept 1", regions)
        yield {"tag": name, "inside": float(result.inside), "outside": float(result.outside)}


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seeds", type=int, default=3)
warnings.simplefilter("ignore")
rows, normalisations, discoveries = [], [], []
for seed in range(parser.parse_args().seeds):
    torch.manual_seed(seed)
    examples, negatives = tags.concept_images(seed=seed)
    for share in SHARES:
        model = tags.train(share, seed)
        cavs = vt.fit_cavs(model, [LAYER], examples, negatives)
        for shape in range(3):
            found = measure(model, cavs, examples, negatives, shape, seed)
            rows.append({"seed": seed, "share": share, "shape": shape} | found)
    normalisations += normalisation_rows(model, examples, negatives, seed)
    discoveries += discovery_rows(model, seed)

table = pd.DataFrame(rows).set_index(["seed", "share", "shape"])
print(table.groupby("share").mean().T.round(3))
by_seed = table.groupby("seed").corr("spearman").accuracy.unstack(0)
by_class = table.groupby(["seed", "shape"]).corr("spearman").accuracy.unstack([0, 1])
print(by_seed.assign(mean=by_seed.mean(axis=1), within_class=by_class.mean(axis=1)).round(2))
print(pd.DataFrame(normalisations).groupby(["tag", "normalisation"], sort=False).mean().round(4))
print(pd.DataFrame(discoveries).round(3))
