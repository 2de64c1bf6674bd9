import numpy as np
import pytest
import quantus
import torch
from captum.attr import LayerAttribution, NoiseTunnel, PerturbationAttribution, visualization
from captum.metrics import infidelity, sensitivity_max

import captum_vtcav as vt
from tests import toys
from tests.toys import close

BUILDERS = {
    "Concept Map": lambda model, cavs: vt.ConceptMap(model, model.first, cavs),
    "Concept Attribution": lambda model, cavs: vt.ConceptAttribution(model, "first", cavs),
    "Class Activation Map": lambda model, _: vt.ClassActivationMap(model, "first", "layercam"),
    "MetaCAM Ensemble": lambda model, _: vt.MetaCAMEnsemble(model, model.first, top_k=[30, 100]),
    "ROAD Metric": lambda model, _: vt.ROADMetric(model, vt.ClassActivationMap(model, "first")),
}
MAPPERS = list(BUILDERS)[:-1]


@pytest.fixture(params=BUILDERS)
def method(request, model, cavs):
    return BUILDERS[request.param](model, cavs)


def test_types_and_names(method, model, x, top):
    is_metric = isinstance(method, vt.ROADMetric)
    assert isinstance(method, PerturbationAttribution if is_metric else LayerAttribution)
    assert is_metric or method.layer is model.first
    assert method.get_name() in BUILDERS
    is_integrated = isinstance(method, vt.ConceptAttribution)
    assert method.multiplies_by_inputs is method.has_convergence_delta() is is_integrated
    found = method.attribute(x.requires_grad_(), target=top)
    assert (found.requires_grad, found.is_contiguous(), found.dtype) == (False, True, torch.float32)
    (again,) = method.attribute((x,), target=top)
    assert torch.equal(found, again)


def test_every_form_of_target(method, x):
    rows = torch.cat([method.attribute(x[i, None], target=t) for i, t in enumerate([2, 0, 3])])
    for target in [2, 0, 3], torch.tensor([2, 0, 3]), np.array([2, 0, 3]), [(2,), (0,), (3,)]:
        close(method.attribute(x, target=target), rows, 2e-5)
    for target in np.int64(2), torch.tensor(2), torch.tensor([2]), (2,):
        close(method.attribute(x, target=target)[0], rows[0], 2e-5)


def test_a_tuple_target_indexes_a_structured_output(model, cavs, x):
    square = vt.ConceptAttribution(lambda images: model(images).view(-1, 2, 2), "first", cavs)
    close(square.attribute(x, (1, 0)), vt.ConceptAttribution(model, "first", cavs).attribute(x, 2))


def test_noise_tunnel_averages_over_its_samples(method, x, top):
    torch.manual_seed(0)
    found = NoiseTunnel(method).attribute(x[:2], nt_samples=3, stdevs=0.1, target=[top, 1])
    torch.manual_seed(0)
    noisy = x[:2].repeat_interleave(3, 0) + torch.normal(0, torch.full((6, 3, 16, 16), 0.1))
    expected = method.attribute(noisy, target=[top] * 3 + [1] * 3).unflatten(0, (2, 3)).mean(1)
    assert expected.abs().max() > 1e-4
    close(found, expected)


@pytest.mark.parametrize("count", [1, 2])
def test_sensitivity_max(method, x, top, count):
    x, shift = x[:count], toys.noise(1, seed=9) / 4
    found = sensitivity_max(method.attribute, x, lambda images: images + shift, target=top)
    before, after = (method.attribute(i, target=top).view(count, -1) for i in (x, x + shift))
    close(found, (before - after).norm(dim=1) / before.norm(dim=1), 1e-3)


@pytest.mark.parametrize("name", MAPPERS)
def test_interpolate_infidelity_and_visualisation(name, model, cavs, x, top):
    coarse = BUILDERS[name](model, cavs).attribute(x, target=top)[:, :1]
    maps = LayerAttribution.interpolate(coarse, (16, 16)).expand_as(x)
    step = 16 // coarse.shape[-1]
    close(maps[:, :1, ::step, ::step], coarse)
    shift = toys.noise(1, seed=9) / 10
    found = infidelity(model, lambda i: (shift.expand_as(i), i - shift), x, maps, target=top)
    expected = ((maps * shift).sum((1, 2, 3)) - (model(x) - model(x - shift))[:, top]) ** 2
    close(found, expected, 1e-4)
    _, axes = visualization.visualize_image_attr(
        maps[0].permute(1, 2, 0).numpy(), sign="positive", outlier_perc=0, use_pyplot=False
    )
    close(axes.images[0].get_array().data, maps[0, 0] / maps[0, 0].max(), 1e-3)


@pytest.mark.parametrize("name", ["Class Activation Map", "MetaCAM Ensemble"])
def test_quantus_sees_the_randomised_model(name, model, x, top):
    builders = {
        "Class Activation Map": lambda copy: vt.ClassActivationMap(copy, "first", "layercam"),
        "MetaCAM Ensemble": lambda copy: vt.MetaCAMEnsemble(copy, "first", top_k=100),
    }
    explain, labels = vt.quantus_explain_func(builders[name]), np.full(3, top)
    close(explain(model, x.numpy(), labels), builders[name](model).attribute(x, top))
    metric = quantus.MPRT(disable_warnings=True, return_last_correlation=True)
    scores = metric(
        model, x.numpy(), labels, None, explain_func=explain, device="cpu", softmax=False
    )
    assert max(scores) < 0.99


def test_road_scores_the_maps_of_quantus(model, x, top):
    cam = vt.ClassActivationMap(model, "first")
    maps = vt.quantus_explain_func(lambda _: cam)(model, x.numpy(), np.full(3, top))
    close(vt.ROADMetric(model).score(x, maps, top), vt.ROADMetric(model, cam).attribute(x, top))
