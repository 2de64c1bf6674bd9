"""The quicker routes through a model give what its own code gives."""

from functools import partial
from types import MethodType

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import captum_vtcav as vt
from captum_vtcav.model.fingerprint import fingerprint, same_weights
from captum_vtcav.model.inputs import Inputs
from captum_vtcav.model.network import Network
from tests import toys
from tests.toys import close


class Mixer(nn.Linear):
    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class Overwrites(nn.Module):
    def forward(self, x):
        return x.sigmoid().mul_(2)


class Skip(nn.Conv2d):
    def forward(self, x):
        return x.add_(super().forward(x * 1))


MIDDLES = {
    "wide dense layer": lambda: [Mixer(128, 256), nn.ReLU(True), Mixer(256, 128)],
    "instance norm, pooled": lambda: [nn.InstanceNorm2d(128), nn.MaxPool2d(2)],
    "batch norm, pooled": lambda: [nn.BatchNorm2d(128), nn.MaxPool2d(3, 2, 1)],
    "in-place skip": lambda: [Mixer(128, 128), Skip(128, 128, 1)],
}


def around(*middle):
    ends = nn.Conv2d(128, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)
    return nn.Sequential(nn.Conv2d(3, 128, 3), *middle, *ends)


def plain_hirescam(model, image):
    features = model[0](image[None])
    (gradient,) = torch.autograd.grad(model[1:](features)[0, 1], features)
    evidence = (gradient * features).sum(1, keepdim=True).relu()
    grown = nn.functional.interpolate(evidence, image.shape[1:], mode="bilinear")[0]
    return (grown - grown.min()) / (grown.max() - grown.min())


@pytest.mark.parametrize("size", [None, 1])
@pytest.mark.parametrize("middle", MIDDLES)
def test_gradients_of_the_recorded_and_of_replayed_images(middle, size, x):
    model = toys.seeded(lambda: around(*MIDDLES[middle]()))
    found = vt.ClassActivationMap(model, "0", "hirescam").attribute(x, 1, internal_batch_size=size)
    close(found, torch.stack([plain_hirescam(model, image) for image in x]), 1e-4)
    close(Network(model).logits(Inputs.of(x)), model(x))
    fullgrad = vt.ClassActivationMap(model, method="fullgrad")
    close(fullgrad.attribute(x[:1], 1), fullgrad.attribute(x.flip(0), 1)[-1:], 1e-4)


def test_in_place_code_that_autograd_refuses(x):
    model = toys.seeded(lambda: around(Overwrites()))
    found = vt.ClassActivationMap(model, "0", "hirescam").attribute(x[:1], 1)
    model[1].forward = lambda x: 2 * x.sigmoid()
    close(found[0], plain_hirescam(model, x[0]), 1e-4)


@pytest.mark.parametrize("layer", [None, "first"])
@pytest.mark.parametrize("method", ["gradcam", "fullgrad"])
def test_the_models_own_code_runs_once(model, x, layer, method):
    runs = []
    model.register_forward_hook(lambda *call: runs.append(1))
    found = vt.ClassActivationMap(model, layer, method).attribute(x, 1)
    assert len(runs) == 1
    close(found, vt.ClassActivationMap(model, layer or "second", method).attribute(x, 1))


def test_default_layers_whose_outputs_were_not_kept(model, cavs, x, monkeypatch):
    expected = toys.fit(model, None)["first", "bright"].direction
    monkeypatch.setattr("captum_vtcav.model.recording._RECENT_BYTES", 0)
    close(toys.fit(model, None)["first", "bright"].direction, expected)


def test_large_weights_have_the_same_fingerprint_by_either_route(monkeypatch):
    weights = [toys.noise(256, (64, 3, 3)), toys.noise(5, ())]
    threaded = fingerprint(weights)
    monkeypatch.setattr("captum_vtcav.model.fingerprint._THREADED_ELEMENTS", torch.inf)
    assert same_weights(threaded, fingerprint(weights))
    weights[0][200, 7] += 1
    assert not same_weights(threaded, fingerprint(weights))


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
@pytest.mark.parametrize("method", ["hirescam", "fullgrad"])
@pytest.mark.parametrize(
    "alter",
    [
        lambda block: block.bn2.register_backward_hook(lambda _, into, __: (-into[0], *into[1:])),
        lambda block: block.register_forward_hook(
            lambda *c: c[2].register_hook(torch.neg) and None
        ),
        lambda block: setattr(
            block,
            "forward",
            MethodType(partial(checkpoint, toys.Block.forward, use_reentrant=False), block),
        ),
    ],
)
def test_gradient_hooks_and_checkpointing_leave_the_first_image_alone(model, x, alter, method):
    explainer = vt.ClassActivationMap(model, "second.conv1", method)
    expected = explainer.attribute(x, 1)
    alter(model.second)
    close(explainer.attribute(x, 1), expected, 1e-4)
