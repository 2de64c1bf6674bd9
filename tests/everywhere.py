"""Every public call, to be run with the model and the images on any device."""

import re
import warnings

import torch
from captum.attr import Saliency
from torchvision.transforms import ToPILImage, ToTensor

import captum_vtcav as vt
from captum_vtcav.widgets import Dashboard
from tests import toys


class Branching(toys.Net):
    def forward(self, x):
        logits = super().forward(x)
        return logits if logits.sum() < 1e9 else -logits


def concept_calls(model, images, x, folder):
    concepts = {"bright": images(toys.bright(12)), "half": vt.Regions(x, boxes=[(0, 0, 8, 16)] * 3)}
    negatives = images(toys.noise(14))
    vt.fit_cavs(model, None, concepts, negatives).save(folder / "cavs")
    cavs = vt.CAVSet.load(folder / "cavs")
    vtcav, method = vt.VisualTCAV(model, cavs), vt.ConceptAttribution(model, "first", cavs)
    yield cavs["first", "half"].direction
    yield vt.ConceptMap(model, "stem", cavs).attribute(x)
    yield method.score(x, images(torch.tensor([0, 1, 3])), n_steps=5)
    yield method.attribute(x, 1, return_convergence_delta=True)[1]
    for baseline in "mean", "random", images(toys.noise(3, (8, 8, 8))):
        yield method.score(x, 3, layer_baselines=baseline)
    yield vtcav.explain(x), "scores"
    for _ in range(2):
        yield vtcav.explain_global(x, 3, checkpoint=folder / "run", min_presence=0.1), "scores"
    pictures = [ToPILImage()(image.sigmoid()) for image in toys.scenes(3)]
    yield vtcav.explain_global(pictures, 3, ToTensor()), "scores"
    yield vt.tcav_scores(model, cavs, x, 3), "sensitivities"
    yield vt.concept_deletion(model, cavs, x, 3, layer="first"), "deletion"
    yield vt.concept_localisation(model, cavs, "half", concepts["half"], negatives), "soft_iou"
    examples = concepts["bright"]
    yield vt.concept_stability(model, "first", examples, negatives, x, 3, repeats=3), "error"
    yield vt.discover_concepts(model, "first", images(toys.scenes(6)), negatives, 2), "attribution"


def cam_calls(model, images, x, folder):
    for method in vt.cams.formulas.FORMULAS:
        yield vt.ClassActivationMap(model, "first", method).attribute(x, [0, 1, 3])
    saliency, maps = Saliency(model), images(toys.noise(3, (8, 8)))
    ensemble = vt.MetaCAMEnsemble(model, None, ["layercam", saliency], "road", [30, 100])
    yield ensemble.attribute(x, 1)
    yield ensemble.explain(x, 1), "fused"
    yield ensemble.search(x[:1], 1, groups={"a": ["hirescam"], "b": ["fullgrad"]}), "scores"
    metric = vt.ROADMetric(model, saliency)
    yield metric.attribute(x, 1)
    yield metric.score(x, maps, 1)
    yield metric.curves(x, maps, 1, return_images=True), "imputed"
    yield metric.threshold(x, maps, 1, top_k=[20, 100]), "curves"
    yield metric.compare({"saliency": saliency, "given": maps}, x, "top"), "scores"


def other_models(model, images, x, folder):
    device = next(model.parameters()).device
    for build, shape in (
        (lambda: Branching(), (3, 16, 16)),
        (lambda: toys.Net(classes=1), (3, 16, 16)),
        (lambda: toys.Net(rank=1), (3, 100)),
        (lambda: toys.Net(rank=3), (3, 6, 12, 12)),
    ):
        model, x = toys.seeded(build).to(device), images(toys.scenes(2, shape))
        cavs = toys.fit(model, ["first"], shape)
        yield vt.ConceptAttribution(model, "first", cavs).score(x, 1)
        yield vt.MetaCAMEnsemble(model, "first", fusion="mean").attribute(x, 1)
        yield vt.ROADMetric(model, Saliency(model)).attribute(x, [0, 1])


def dashboard_calls(model, images, x, folder):
    board = Dashboard(
        model, toys.fit(model), images(toys.scenes(6)), negatives=toys.noise(14), background=False
    )
    board.selection.members = ["layercam", "fullgrad"]
    for tab, panel in board.panels.items():
        board.selection.tab = tab
        if hasattr(panel, "start"):
            panel.start.click()
        problems = re.findall('class="problem">([^<]*)', toys.text_of(board.wait()))
        assert not problems, problems
        board.export(folder / "view.html")
    yield board.panels["Global"].result, "scores"


def results(model_device, image_device, folder):
    """One tensor on the CPU for each call. Rich results are also drawn and tabulated."""
    model, found = toys.net().to(model_device), []
    for calls in concept_calls, cam_calls, other_models, dashboard_calls:
        with warnings.catch_warnings(action="ignore", category=vt.ConceptWarning):
            x = toys.scenes(3).to(image_device)
            for result in calls(model, lambda tensor: tensor.to(image_device), x, folder):
                if isinstance(result, tuple):
                    rich, field = result
                    assert len(rich.to_frame())
                    assert rich.plot().axes
                    found.append(torch.as_tensor(getattr(rich, field)).cpu())
                else:
                    found.append(result.cpu())
    return found
