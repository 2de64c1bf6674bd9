import copy

import pytest
import pytorch_grad_cam as peer
import torch
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget

from captum_vtcav import ClassActivationMap
from captum_vtcav.cams.principal import principal_component
from tests import plain, toys
from tests.toys import close

PEERS = {
    "gradcam": peer.GradCAM,
    "gradcam++": peer.GradCAMPlusPlus,
    "xgradcam": peer.XGradCAM,
    "hirescam": peer.HiResCAM,
    "gradcam_elementwise": peer.GradCAMElementWise,
    "layercam": peer.LayerCAM,
    "eigencam": peer.EigenCAM,
    "eigengradcam": peer.EigenGradCAM,
    "scorecam": peer.ScoreCAM,
    "ablationcam": peer.AblationCAM,
    "fullgrad": peer.FullGrad,
}


def finish(coarse):
    def scale(values):
        return (values - values.min()) / (values.max() - values.min())

    grown = torch.nn.functional.interpolate(scale(coarse.relu())[None, None], 16, mode="bilinear")
    return scale(grown[0, 0])


@pytest.mark.parametrize("layer", ["first", "second"])
@pytest.mark.parametrize("name", PEERS)
def test_each_method_matches_the_peer(name, layer, model, x, top, monkeypatch):
    del model.unused
    model.first.bn2.bias.data[3] = model.second.bn2.bias.data[3] = -99  # a dead channel
    model.head.bias.data += 20  # the peer's AblationCAM needs a positive logit
    found = ClassActivationMap(model, layer, name).attribute(x, top)[:, 0]
    other = copy.deepcopy(model)
    if name.startswith("eigen"):
        module = getattr(peer, "eigen_cam" if name == "eigencam" else "eigen_grad_cam")
        monkeypatch.setattr(module, "get_2d_projection", oriented(module.get_2d_projection))
    with PEERS[name](other, [other.get_submodule(layer)]) as cam:
        expected = cam(x.clone(), [ClassifierOutputTarget(top)] * 3)
    assert found.amax() == 1
    close(found, expected, 1e-4)


def oriented(project):
    def with_sign(batch):
        maps = project(batch)
        return maps * (2 * ((maps * batch.sum(1)).sum((1, 2), keepdims=True) > 0) - 1)

    return with_sign


@pytest.mark.parametrize("layer", ["first", "first.bn2"])
def test_ablation_zeroes_channels_and_survives_a_negative_logit(model, x, top, layer):
    model.head.bias.data -= 50
    maps, logits = plain.run(model, layer, x[:1])
    drops = [
        (logits - plain.run(model, layer, x[:1], lambda a, keep=keep: a * keep)[1])[0, top]
        for keep in (1 - torch.eye(8)).view(8, 8, 1, 1)
    ]
    expected = finish(sum(drop * channel for drop, channel in zip(drops, maps[0], strict=True)))
    close(ClassActivationMap(model, layer, "ablationcam").attribute(x, top)[0, 0], expected, 2e-4)


def test_fullgrad_ignores_a_biased_layer_that_does_not_run(model, x):
    found = ClassActivationMap(model, "first", "fullgrad").attribute(x, 0)
    del model.unused
    assert torch.equal(found, ClassActivationMap(model, "first", "fullgrad").attribute(x, 0))


def test_randomcam_is_seeded(model, x):
    weights = 2 * torch.rand(8, generator=torch.Generator().manual_seed(3)) - 1
    expected = finish((weights.view(8, 1, 1) * plain.features(model, "first", x)[1]).sum(0))
    close(ClassActivationMap(model, "first", "randomcam", seed=3).attribute(x)[1, 0], expected)


@pytest.mark.parametrize("name", sorted(PEERS.keys() - {"fullgrad"}))
def test_a_dead_layer_gives_a_zero_map(name, model, x):
    model.first.bn2.bias.data[:] = -99
    assert not ClassActivationMap(model, "first", name).attribute(x, 0).any()


def test_an_unknown_method_is_named():
    with pytest.raises(ValueError, match="Did you mean 'gradcam'"):
        ClassActivationMap(toys.net(), "first", "GradCAM")


@pytest.mark.parametrize("shape", [(300, 18, 18), (400, 17, 17)])
@pytest.mark.parametrize("spectrum", ["falling", "flat", "rank one", "zero"])
def test_the_principal_component_of_a_large_layer(shape, spectrum):
    features = toys.noise(2, shape).double()
    pattern = features[:, :1] * features[:, :, :1, :1]
    features = {"falling": features + pattern, "flat": features, "rank one": pattern}.get(
        spectrum, 0 * features
    )
    centred = features.flatten(2) - features.flatten(2).mean(2, keepdim=True)
    _, values, rows = torch.linalg.svd(centred, full_matrices=False)
    found = principal_component(features).flatten(1)
    expected = values[:, :1] * rows[:, 0]
    close(found, expected * (found * expected).sum(1, keepdim=True).sign(), 1e-6)
