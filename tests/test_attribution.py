import pytest
import torch
from torch import nn

from captum_vtcav import ConceptAttribution, ConceptMap, VisualTCAV, fit_cavs
from tests import plain, toys
from tests.toys import close

LAYERS = ["stem.0", "stem", "first.bn1", "first.conv2", "first", "second"]


@pytest.mark.parametrize("layer", LAYERS)
def test_maps_and_attributions_follow_the_equations(x, layer):
    model = toys.net(2)
    cavs = toys.fit(model, [layer])
    maps = ConceptMap(model, layer, cavs).attribute(x)
    found = torch.stack(
        [ConceptAttribution(model, layer, cavs).attribute(x, t, n_steps=7) for t in range(4)]
    )
    assert found.max() > 1e-4
    for row, features in enumerate(plain.features(model, layer, x)):
        close(maps[row], torch.stack([plain.concept_map(features, cav) for cav in cavs.at(layer)]))
        for target in range(4):
            expected = plain.concept_attribution(model, layer, cavs, x[row], target, 7)
            close(found[target, row], expected, 1e-6)


@pytest.mark.parametrize("layer", LAYERS)
def test_the_default_effort_is_close_to_300_steps(model, x, layer):
    vtcav = VisualTCAV(model, toys.fit(model, [layer]))
    close(vtcav.explain(x).scores, vtcav.explain(x, n_steps=300).scores, 1e-3)


def test_closed_form_and_a_concept_that_is_visible_but_unused():
    model, shades = toys.colour_model(), torch.linspace(0.9, 1.1, 11).view(-1, 1, 1, 1)
    colours = {
        n: shades * torch.eye(3)[i].view(3, 1, 1).expand(3, 2, 2) for i, n in enumerate("rgb")
    }
    blank = 1e-9 * shades * torch.tensor([1, -1]).expand(3, 2, 2)
    cavs = fit_cavs(model, "0", colours, blank)
    close([cavs["0", "r"].lower, cavs["0", "r"].upper], [0, 1])
    image = torch.tensor([[[1, 0.5], [0, 0]], [[0, 0], [1, 0]], [[0, 0], [0, 1]]])[None]
    result = VisualTCAV(model, cavs).explain(image, targets=[0, 1])
    close(result.maps["0"], image)
    # Red: shares of 2/3 and 1/3 under masks of 1 and 1/2. Green: its logit gains 0.5 to red's 1.5.
    close(result.scores[0, 0], [[2 / 3 + 1 / 6, 0], [0, 1 / 3], [0, 0]])
    assert "does not raise" in result.notes[0, 0, 2, 0]
    assert "absent" in VisualTCAV(model, cavs).explain(-image).notes[0, 0, 0, 0]


@pytest.mark.parametrize("squeezed", [False, True])
@pytest.mark.parametrize("target", [0, 1, None])
def test_both_classes_of_one_logit(x, target, squeezed):
    model = toys.net(classes=1)
    cavs = toys.fit(model)
    forward = (lambda images: model(images)[:, 0]) if squeezed else model
    found = ConceptAttribution(forward, model.first, cavs).attribute(x, target, n_steps=5)
    expected = plain.concept_attribution(model, "first", cavs, x[1], int(target != 0), 5)
    assert expected.max() > 1e-4
    close(found[1], expected, 1e-6)


def test_baselines(model, cavs, x, top):
    method = ConceptAttribution(model, "first", cavs)
    negatives = plain.features(model, "first", toys.noise(14))
    draw = torch.randn(8, 8, 8, generator=torch.Generator().manual_seed(4))
    spread = negatives.std((0, 2, 3), correction=0).view(8, 1, 1)
    own = toys.noise(3, (8, 8, 8))
    for choice, baseline in [
        ("mean", negatives.mean(0)),
        ("random", (negatives.mean(0) + spread * draw).relu()),
        (0.1, torch.full((8, 8, 8), 0.1)),
        (own[0], own[0]),
        (own, own[2]),
    ]:
        found = method.attribute(x, top, n_steps=4, layer_baselines=choice, seed=4)
        close(
            found[2], plain.concept_attribution(model, "first", cavs, x[2], top, 4, baseline), 2e-6
        )
    with pytest.raises(ValueError, match="feature space"):
        method.attribute(x, top, layer_baselines=torch.zeros_like(x))


def test_convergence_delta_is_that_of_the_feature_space_path(model, cavs, x):
    def logits_at(point):
        return model.head(model.second(point[None]).mean((2, 3)))[0]

    maps = plain.features(model, "first", x)[1]
    integrated, change = plain.integrated_gradients(logits_at, maps, 2, 3)
    method = ConceptAttribution(model, "first", cavs)
    _, delta = method.attribute(x, 2, n_steps=3, return_convergence_delta=True)
    close(delta[1], integrated.sum() - change[2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": None}, "choose one with `target`"),
        ({"target": 4}, "not one of the model's 4 classes"),
        ({"target": -1}, "not one of the model's 4 classes"),
        ({"target": [0, 1]}, "2 targets for 3 images"),
        ({"target": 1.5}, "class index"),
        ({"n_steps": 0}, "n_steps"),
        ({"internal_batch_size": 0}, "batch size"),
        ({"layer_baselines": "black"}, "layer_baselines"),
    ],
)
def test_bad_arguments_are_named(model, cavs, x, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ConceptAttribution(model, "first", cavs).attribute(x, **{"target": 0} | options)


def test_a_layer_without_cavs_is_named(model, cavs):
    with pytest.raises(ValueError, match=r"no CAVs for layer 'stem'.*first, second"):
        ConceptMap(model, "stem", cavs)


def test_the_default_effort_matches_a_fine_integral_past_a_layer_norm(x):
    def build():
        pooling = nn.AdaptiveAvgPool2d(1), nn.Flatten()
        return nn.Sequential(
            nn.Conv2d(3, 8, 3, 2), *pooling, nn.LayerNorm(8, 1e-12), nn.Linear(8, 4)
        )

    model = toys.seeded(build).double()
    cavs, maps = toys.fit(model, ["0"]), plain.features(model, "0", x.double())[0]
    positions = torch.logspace(-11, 0, 3000, dtype=torch.float64)
    path = (positions.view(-1, 1, 1, 1) * maps).requires_grad_()
    logits = model[1:](path)
    change = (logits[-1] - logits[0]).detach()
    target = int(change.argmax())
    (gradient,) = torch.autograd.grad(logits[:, target].sum(), path)
    integrated = maps * torch.trapezoid(gradient, positions, dim=0)
    expected = plain.attribution(maps, cavs.at("0"), integrated, change, target).sum((1, 2))
    assert expected.max() > 0.01
    close(ConceptAttribution(model, "0", cavs).score(x[:1], target)[0], expected, 1e-3)


@pytest.mark.parametrize("n_steps", [None, 20])
def test_reduced_precision_is_close_and_no_default_on_a_cpu(model, cavs, x, n_steps, request):
    exact = VisualTCAV(model, cavs).explain(x, n_steps=n_steps).scores
    request.getfixturevalue("quick_bfloat16")
    assert torch.equal(VisualTCAV(model, cavs).explain(x, n_steps=n_steps).scores, exact)
    reduced = VisualTCAV(model, cavs, reduced_precision=True).explain(x, n_steps=n_steps).scores
    assert not torch.equal(reduced, exact)
    close(reduced, exact, 2e-3)


@pytest.mark.usefixtures("quick_bfloat16")
def test_precision_is_not_reduced_where_it_would_move_the_logits(model, cavs, x):
    with torch.no_grad():
        model.second.bn2.bias += 3000  # bfloat16 then keeps nothing of the image's part
    cavs = cavs.select(["first"])
    found = ConceptAttribution(model, "first", cavs, reduced_precision=True).score(x, 3)
    assert found.max() > 0.01
    assert torch.equal(found, ConceptAttribution(model, "first", cavs).score(x, 3))


@pytest.mark.usefixtures("quick_bfloat16")
def test_precision_is_not_reduced_where_an_operation_refuses_it(model, cavs, x):
    model.second.bn2.register_forward_hook(lambda *call: call[2].lerp(torch.zeros(1), 0.1))
    found = ConceptAttribution(model, "first", cavs, reduced_precision=True).score(x, 3)
    assert torch.equal(found, ConceptAttribution(model, "first", cavs).score(x, 3))
