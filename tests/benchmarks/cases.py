"""Every public call, with its floor and its peer."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from unittest.mock import patch

import numpy as np
import pytorch_grad_cam as gradcam
import quantus
import torch
from captum.attr import LayerIntegratedGradients
from pytorch_grad_cam.metrics.road import ROADCombined
from pytorch_grad_cam.utils.model_targets import (
    ClassifierOutputSoftmaxTarget,
    ClassifierOutputTarget,
)

import captum_vtcav as vt
from captum_vtcav.cams.formulas import FORMULAS
from captum_vtcav.model.inputs import Inputs
from captum_vtcav.model.network import Network
from captum_vtcav.road.masks import removal_masks
from tests.benchmarks.floors import TARGET
from tests.test_cams import PEERS

QUIET = {"progress": False}


@dataclass
class Case:
    build: Callable
    """Makes the explainer, as part of the first call, and returns the call."""
    floor: Callable
    """Seconds. It may use what was counted during the call."""
    effort: float
    """Roughly how many forward passes an image takes, to keep within the time budget."""
    peer: Callable | None = None
    """Takes the bench, and runs on its first image."""
    peer_repeats: float = 1
    peer_effort: float = 1
    error: Callable | None = None
    fixed: float = 0
    """The forward passes that even one image takes."""


def first_row_difference(ours, peer):
    return float(np.abs(np.asarray(ours[0].cpu()).ravel() - np.ravel(peer)).max())


def front(b, layer):
    """The first image runs in full, or a layer that is called twice would go unnoticed."""
    return 1 + (len(b.x) - 1) * (1 - b.share(layer))


def steps(b, layer):
    return 1 + b.share(layer) * (300 if b.name in ("vit", "convnext") else 50)


def channels(b, layer):
    return len(b.cavs[layer, "striped"].direction)


def list_layers(b, _):
    return Case(lambda: partial(vt.list_layers, b.model, b.x), lambda: b.passes(1), 1)


def fit(b, _):
    def run():
        half = len(b.files) // 2
        sources = {"c": b.files[: half or 1]}, b.negatives[: half or 1]
        return vt.fit_cavs(b.model, None, *sources, b.transform, **QUIET)

    return Case(lambda: run, lambda: b.passes(files=max(2, len(b.files))), 1.2)


def discover(b, layer):
    def run():
        own, negatives = (files[: max(4, len(b.x) // 2)] for files in (others, b.negatives))
        return vt.discover_concepts(b.model, layer, own, negatives, 4, None, b.transform, **QUIET)

    others = sorted(b.data.glob("classes/*/*"), reverse=True)
    return Case(
        lambda: run,
        lambda: b.with_tails(files=max(8, len(b.x))),
        steps(b, layer),
        fixed=4 * steps(b, layer),
    )


def concept_map(b, layer):
    return Case(
        lambda: partial(vt.ConceptMap(b.model, layer, b.cavs).attribute, b.x),
        lambda: b.passes(front(b, layer)),
        1,
    )


def captum_integral(layers, b):
    """Its default of 50 steps, in batches that suit a CPU's caches better than one of 50."""
    size = 5 if b.device == "cpu" else None
    for layer in layers:
        method = LayerIntegratedGradients(b.model, b.model.get_submodule(layer))
        method.attribute(b.x[:1], target=TARGET, internal_batch_size=size)


def concept_attribution(b, layer):
    return Case(
        lambda: partial(vt.ConceptAttribution(b.model, layer, b.cavs).score, b.x, TARGET),
        lambda: b.with_tails(len(b.x)),
        steps(b, layer),
        partial(captum_integral, [layer]),
        peer_effort=100,
    )


def explain(b, _, **options):
    def difference(ours, _):
        exact = vt.VisualTCAV(b.model, b.cavs).explain(b.x[:1])
        return first_row_difference(ours.scores, exact.scores)

    return Case(
        lambda: partial(vt.VisualTCAV(b.model, b.cavs, **options).explain, b.x),
        lambda: b.with_tails(len(b.x)),
        2 * sum(steps(b, layer) for layer in b.cavs.layers),
        partial(captum_integral, b.cavs.layers),
        3,
        peer_effort=100 * len(b.cavs.layers),
        error=difference if options else None,
    )


def over_files(function, extra_effort=0):
    def case(b, layer):
        return Case(
            lambda: lambda: function(b, b.cavs.select([layer])),
            lambda: b.with_tails(files=len(b.x)),
            steps(b, layer) + extra_effort * b.share(layer),
        )

    return case


def explain_global(b, cavs):
    return vt.VisualTCAV(b.model, cavs).explain_global(b.files, TARGET, b.transform, **QUIET)


def tcav_scores(b, cavs):
    return vt.tcav_scores(b.model, cavs, b.files, TARGET, b.transform, **QUIET)


def deletion(b, cavs):
    return vt.concept_deletion(b.model, cavs, b.files, TARGET, b.transform, **QUIET)


def localisation(b, _):
    def run():
        regions = vt.Regions(b.files, boxes=[(40, 40, 160, 160)] * len(b.files))
        return vt.concept_localisation(
            b.model, b.cavs, "striped", regions, None, b.transform, **QUIET
        )

    return Case(lambda: run, lambda: b.passes(files=len(b.x)), 1.2)


def stability(b, layer):
    def run():
        sources = examples, b.negatives[:20], b.files
        return vt.concept_stability(b.model, layer, *sources, TARGET, b.transform, **QUIET)

    examples = sorted((b.data / "concepts" / "striped").iterdir())[:20]
    return Case(lambda: run, lambda: b.with_tails(files=40 + len(b.x)), steps(b, layer), fixed=40)


def cam(method, b, layer):
    def patches(tokens):
        return tokens[:, 1:].unflatten(1, (b.x.shape[-1] // 16, -1)).permute(0, 3, 1, 2)

    def peer(b):
        options = {"reshape_transform": patches} if b.name == "vit" else {}
        if b.name == "vit" and method == "ablationcam":
            options["ablation_layer"] = gradcam.AblationLayerVit()
        kind = PEERS.get(method, gradcam.RandomCAM)
        with kind(b.spare, [b.spare.get_submodule(layer)], **options) as explainer:
            return explainer(b.x[:1].clone(), [ClassifierOutputTarget(TARGET)])

    def floor():
        count = len(b.x)
        if method in ("eigencam", "randomcam"):
            return b.passes(front(b, layer))
        if method == "scorecam":
            features = Network(b.model, [layer]).passes(Inputs.of(b.x), "features")
            varying = sum(int((p.features(layer).flatten(2).std(2) > 0).sum()) for _, p in features)
            return b.passes(count + varying)
        return b.with_tails(count, count * (1 if method == "fullgrad" else b.share(layer)))

    each = channels(b, layer)
    efforts = {"scorecam": each, "ablationcam": 1 + each * b.share(layer)}
    return Case(
        lambda: partial(vt.ClassActivationMap(b.model, layer, method).attribute, b.x, TARGET),
        floor,
        efforts.get(method, 2.5),
        peer,
        peer_effort=2 * each if method in efforts else 3,
        error=None if method[:5] in ("eigen", "rando") else first_row_difference,
    )


def road_peer(b):
    """Without noise."""
    targets, maps = [ClassifierOutputSoftmaxTarget(TARGET)], b.maps[:1, 0].cpu().numpy()
    with patch.object(torch, "randn_like", torch.zeros_like):  # it has no switch for its noise
        return ROADCombined([20, 40, 60, 80])(b.x[:1], maps, targets, b.model)


def road(b, _):
    return Case(
        lambda: partial(
            vt.ROADMetric(b.model, ties="together", noise=0).score, b.x, b.maps, TARGET
        ),
        lambda: b.with_tails(len(b.x)),
        12,
        road_peer,
        error=first_row_difference,
    )


def road_quantus(b, _):
    """Quantus 0.6's ROAD class fails on colour images, so its imputer runs on our eight masks."""

    def peer(b):
        masks = removal_masks(b.maps[:1, 0].cpu(), [20, 40, 60, 80], "random", 0).flatten(0, 2)
        image = b.x[0].cpu().numpy()
        filled = [quantus.noisy_linear_imputation(image, np.flatnonzero(mask)) for mask in masks]
        with torch.no_grad():
            b.model(torch.tensor(np.stack(filled)).to(b.x))

    return Case(
        lambda: partial(vt.ROADMetric(b.model).score, b.x, b.maps, TARGET),
        lambda: b.with_tails(len(b.x)),
        12,
        peer,
    )


def threshold(b, _):
    return Case(
        lambda: partial(vt.ROADMetric(b.model).threshold, b.x, b.maps, TARGET),
        lambda: b.with_tails(len(b.x)),
        60,
        road_peer,
        37,
    )


def compare(b, _):
    def build():
        methods = {"gradcam": vt.ClassActivationMap(b.model, b.cavs.layers[-1])}
        metric = vt.ROADMetric(b.model)
        return partial(metric.compare, methods, b.files, TARGET, b.transform, **QUIET)

    return Case(build, lambda: b.with_tails(files=len(b.x)), 24, road_peer, 2)


def metacam(name, sweeps, b, layer):
    """The peer's time is that of its ROAD scores alone."""
    each, options = channels(b, layer), {} if name == "attribute" else QUIET
    masked = each if name == "search" else 0
    return Case(
        lambda: partial(getattr(vt.MetaCAMEnsemble(b.model, layer), name), b.x, TARGET, **options),
        lambda: b.with_tails(len(b.x) * (1 + masked), len(b.x)),
        60 * sweeps + masked + each * b.share(layer),
        road_peer,
        37 * sweeps,
    )


AT_A_LAYER = {
    "ConceptMap": concept_map,
    "ConceptAttribution": concept_attribution,
    "explain_global": over_files(explain_global),
    "discover_concepts": discover,
    "tcav_scores": over_files(tcav_scores),
    "concept_deletion": over_files(deletion, 110),
    "concept_stability": stability,
    **{method: partial(cam, method) for method in FORMULAS if method != "fullgrad"},
    "MetaCAM": partial(metacam, "attribute", 1),
    "MetaCAM.explain": partial(metacam, "explain", 10),
    "search": partial(metacam, "search", 63),
}
CALLS = AT_A_LAYER | {
    "list_layers": list_layers,
    "fit_cavs": fit,
    "explain": explain,
    "explain/bfloat16": partial(explain, reduced_precision=True),
    "concept_localisation": localisation,
    "fullgrad": partial(cam, "fullgrad"),
    "ROAD": road,
    "ROAD/Quantus": road_quantus,
    "threshold": threshold,
    "compare": compare,
}
