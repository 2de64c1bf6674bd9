import numpy as np
import pytest
import torch
from captum.attr import InputXGradient, LayerGradCam, Occlusion, Saliency
from pytorch_grad_cam.metrics.road import NoisyLinearImputer, ROADCombined
from pytorch_grad_cam.utils.model_targets import ClassifierOutputSoftmaxTarget
from torch import nn

from captum_vtcav import ClassActivationMap, ROADMetric
from captum_vtcav.road.imputation import impute
from captum_vtcav.road.masks import random_map, removal_masks
from tests import plain, toys
from tests.toys import close


def hard_masks(size):
    scatter = toys.noise(1, size)[0]
    one_left, hole = torch.ones(size, dtype=torch.bool), torch.zeros(size, dtype=torch.bool)
    one_left.view(-1)[[0, -2]] = False
    hole[tuple(slice(1, -1) for _ in size)] = True
    blobs = random_map(size, 0)
    return torch.stack(
        [one_left, hole, scatter > 0, scatter > -1.2, blobs > 0.3, blobs < 2, blobs > 2]
    )


@pytest.mark.parametrize(
    "size", [(224, 224), (97, 61), (1, 40), (3, 3), (1000,), (30000,), (7, 16, 13), (1, 9, 9)]
)
def test_imputation_equals_a_direct_solve(size):
    masks = hard_masks(size)
    image = 2 * toys.noise(1, (2, *size), 5)[0] + 4 * random_map(size, 1)
    found = impute(image.expand(len(masks), *image.shape), masks)
    for filled, mask in zip(found, masks, strict=True):
        close(filled, plain.impute(image, mask) if mask.any() else image, 1e-3)
        assert torch.equal(filled[:, ~mask], image[:, ~mask])


def test_the_oracle_is_the_peers_imputer(x):
    mask = random_map((16, 16), 0) > 0.4
    close(plain.impute(x[0], mask), NoisyLinearImputer(noise=0)(x[0], (~mask).float()))


@pytest.mark.parametrize("floor", [0, 0.6])
def test_scores_match_the_peer(model, x, top, floor, monkeypatch):
    monkeypatch.setattr(torch, "randn_like", torch.zeros_like)
    maps = torch.stack([random_map((16, 16), seed) for seed in range(3)])
    maps = maps * (maps > floor)
    targets = [ClassifierOutputSoftmaxTarget(top)] * 3
    expected = ROADCombined([20, 40, 60, 80])(x, maps.numpy(), targets, model)
    close(ROADMetric(model, ties="together", noise=0).score(x, maps, top), expected, 1e-4)


def test_random_ties_remove_exactly_the_share_in_a_seeded_order():
    maps = (random_map((10, 10), 0) > 0.5).float()[None]
    first, again, other = (removal_masks(maps, [20, 80], "random", seed) for seed in (0, 0, 1))
    assert first.sum((3, 4)).tolist() == [[[20, 80], [20, 80]]]
    assert maps[0][first[0, 0, 0]].all()
    assert not maps[0][first[0, 1, 0]].any()
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def spot_model():
    """Class 1 is the brightness of a fixed square."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 2, bias=False))
    spot = torch.zeros(1, 16, 16)
    spot[:, 5:10, 5:10] = 1
    model[1].weight.data = torch.stack([0 * spot, spot / 25]).expand(2, 3, 16, 16).flatten(1)
    return model, (2 * spot - 1).expand(1, 3, 16, 16), spot


def test_good_random_and_inverted_maps_fall_in_order():
    model, image, spot = spot_model()
    good, blind, inverted = (
        ROADMetric(model).score(image, m, 1) for m in (spot, toys.noise(1, (16, 16)), -spot)
    )
    assert good > blind + 0.2 > inverted + 0.4
    assert ROADMetric(model).score(image, 0 * spot, 1) == 0


def test_curves_orders_and_imputed_images(model, x, top):
    maps = toys.noise(3, (16, 16), 7)
    curves = ROADMetric(model, noise=0.05).curves(x, maps, top, return_images=True)
    seen = model(curves.imputed.flatten(0, 2)).softmax(1)[:, top].view(3, 2, 4)
    close(torch.stack([curves.most, curves.least], 1), seen)
    untouched = model(x).softmax(1)[:, top]
    close(
        ROADMetric(model, noise=0.05, order="most").score(x, maps, top),
        untouched - seen[:, 0].mean(1),
    )
    close(
        ROADMetric(model, noise=0.05, order="least").score(x, maps, top),
        seen[:, 1].mean(1) - untouched,
    )
    clean = ROADMetric(model, noise=0).curves(x, maps, top, return_images=True).imputed
    added = (curves.imputed - clean)[0, 0, 3]
    assert added.count_nonzero() == 3 * 205
    assert added[added != 0].std() == pytest.approx(0.05, rel=0.1)
    assert curves.plot(1).axes[0].lines[1].get_ydata()[1:].tolist() == curves.most[1].tolist()


def test_maps_of_any_form(model, x, top):
    metric, coarse = ROADMetric(model), toys.noise(3, (5, 4, 4), 7) - 3
    full = nn.functional.interpolate(coarse.sum(1, keepdim=True), (16, 16), mode="bilinear")
    for maps in coarse, coarse.numpy(), full[:, 0], list(full), (full,):
        close(metric.score(x, maps, top), metric.score(x, full, top))


def test_any_captum_attribution(model, x, top):
    window = {"sliding_window_shapes": (3, 8, 8), "strides": (3, 4, 4)}
    for explainer, options in [
        (Saliency(model), {}),
        (LayerGradCam(model, model.first), {}),
        (Occlusion(model), window),
    ]:
        maps = explainer.attribute(x.clone().requires_grad_(), target=top, **options)
        expected = ROADMetric(model).score(x, maps, top)
        close(ROADMetric(model, explainer).attribute(x, top, **options), expected)
        close(ROADMetric(model, (explainer, options)).attribute(x, top), expected)


def test_one_logit_and_multi_label_heads_use_the_sigmoid(x):
    model, maps = toys.net(classes=1), toys.noise(3, (16, 16), 7)
    metric = ROADMetric(model, InputXGradient(model), ties="together", noise=0)
    positive = plain.road(model, x[0], maps[0], 0, torch.sigmoid)
    close(metric.score(x[[0, 0]], maps[[0, 0]], [1, 0]), [positive, -positive], 1e-4)
    signed = InputXGradient(model).attribute(x.clone().requires_grad_())
    signed[1] *= -1
    close(metric.attribute(x, [1, 0, 1]), metric.score(x, signed, [1, 0, 1]))
    model = toys.net()
    expected = plain.road(model, x[0], maps[0], 2, torch.sigmoid)
    for forward, multi_label in (model, True), (nn.Sequential(model, nn.Sigmoid()), None):
        metric = ROADMetric(forward, ties="together", noise=0, multi_label=multi_label)
        close(metric.score(x, maps, 2)[0], expected, 1e-4)


def test_adaptive_thresholding_of_a_single_map(model, x, top):
    relevance = random_map((16, 16), 2)
    result = ROADMetric(model, noise=0).threshold(x[:1], relevance, top, top_k=[15, 40, 100])
    cuts = [relevance * (relevance >= np.percentile(relevance, 100 - k)) for k in (15, 40, 100)]
    expected = torch.stack([plain.road(model, x[0], cut, top) for cut in cuts])
    close(result.curves[0], expected, 1e-4)
    close(result.maps[0, 0], cuts[expected.argmax()])
    close(result.score, ROADMetric(model, noise=0).score(x[:1], result.maps, top))


def test_comparison_over_a_data_set(model):
    images, maps, labels = toys.scenes(6), toys.noise(6, (16, 16)), [0, 1, 2, 3, 0, 1]
    cam, metric = ClassActivationMap(model, "first"), ROADMetric(model)
    table = metric.compare({"cam": cam, "$own": maps}, iter(images), labels)
    close(table.scores[:, 0], ROADMetric(model, cam).attribute(images, labels))
    close(table.scores[:, 1], metric.score(images, maps, labels))
    assert table.to_frame().method.tolist() == ["cam", "$own", "random control"]
    assert (table.interval[:, 0] <= table.mean).all()
    assert len(table.plot().axes[0].patches) == 3
    predicted = metric.compare({"own": maps}, images, "top").scores[:, 0]
    close(predicted, metric.score(images, maps, model(images).argmax(1)))
    with pytest.raises(ValueError, match="5 targets for"):
        metric.compare({"cam": cam}, iter(images), labels[:5])


def test_bad_input_is_named(model, x):
    for shape in (2, 16, 16), (3, 16, 16, 3), (3, 32, 32), (3, 256), (3, 4, 16):
        with pytest.raises(ValueError, match="does not fit images"):
            ROADMetric(model).score(x, torch.zeros(shape), 0)
    with pytest.raises(ValueError, match="row 1 contains NaN"):
        ROADMetric(model).score(x, torch.ones(3, 4, 4) / torch.tensor([1, 0, 1]).view(3, 1, 1), 0)
    for options in (
        {"percentiles": [20, 100]},
        {"percentiles": [0.2]},
        {"ties": "first"},
        {"noise": -1},
        {"order": "x"},
    ):
        with pytest.raises(ValueError, match=next(iter(options))):
            ROADMetric(model, **options)
    with pytest.raises(ValueError, match="use score"):
        ROADMetric(model).attribute(x, 0)
