import warnings

import pytest
import torch
from scipy.stats import spearmanr

import captum_vtcav as vt
from tests import plain, toys
from tests.toys import close


@pytest.mark.parametrize("layer", ["first", "first.bn2"])
def test_deletion_follows_equations_7_to_10(model, x, top, layer):
    cavs = toys.fit(model, [layer])
    result = vt.concept_deletion(model, cavs, x, top)
    direction = cavs[layer, "striped"].direction

    def alpha(images):
        return (
            torch.einsum("nchw,c->nhw", plain.features(model, layer, images), direction)
            / direction.norm() ** 2
        )

    removed = (alpha(x) - alpha(toys.noise(14)).mean()).relu()[:, None] * direction.view(-1, 1, 1)
    floor = 0 if layer == "first" else -torch.inf
    curve = torch.stack(
        [
            plain.run(model, layer, x, lambda f, t=t: (f - t / 10 * removed).clamp_min(floor))[1][
                :, top
            ].mean()
            for t in range(11)
        ]
    )
    close(result.deletion[1], curve, 1e-4)
    close(result.deletion_area[1], (curve[:-1] + curve[1:]).sum() / 20, 1e-4)
    close(result.insertion_area[1], result.deletion_area[1] - curve[-1], 1e-4)
    close(result.attributions, vt.ConceptAttribution(model, layer, cavs).score(x, top))
    close(result.plot().axes[1].lines[1].get_ydata().copy(), curve.flip(0), 1e-4)
    with pytest.raises(ValueError, match="needs 3 concepts"):
        _ = result.rank_agreement
    assert "needs 3 concepts" in repr(result)


def test_rank_agreement(model, cavs, x, top):
    third = vt.fit_cavs(model, cavs.layers, {"mixed": toys.scenes(12, seed=20)}, toys.noise(14))
    result = vt.concept_deletion(model, cavs.merge(third), x, top)
    table = result.to_frame()
    assert result.rank_agreement == -spearmanr(table.attribution, table.deletion_area).statistic


def test_tcav_is_the_share_of_positive_directional_derivatives(model, cavs):
    x, model = toys.scenes(6).double(), model.double()
    result = vt.tcav_scores(model, cavs, x, 1)
    step = 1e-7 * cavs["first", "striped"].direction.view(-1, 1, 1)
    slopes = (plain.run(model, "first", x, lambda f: f + step)[1] - model(x))[:, 1] / 1e-7
    close(result.sensitivities[:, 0, 1], slopes, 1e-4)
    close(result.tcav[0, 1], (slopes > 0).float().mean())
    close(result.attributions, vt.VisualTCAV(model, cavs).explain_global(x, 1).scores)
    assert len(result.plot().axes) == 2


def test_localisation(model, cavs, x):
    regions = vt.Regions(x, boxes=[(0, 0, 8, 16)] * 3)
    result = vt.concept_localisation(model, cavs, "bright", regions, toys.noise(4, seed=9))
    method = vt.ConceptMap(model, "second", cavs)
    inside, outside = method.attribute(x)[:, 0].split(4, 2)
    close(result.balanced_mse[1], (((1 - inside) ** 2).mean() + (outside**2).mean()) / 2)
    close(result.soft_iou[1], (inside.sum((1, 2)) / (32 + outside.sum((1, 2)))).mean())
    close(result.on_negatives[1], method.attribute(toys.noise(4, seed=9))[:, 0].mean())
    close([result.inside[1], result.outside[1]], [inside.mean(), outside.mean()])
    assert len(result.plot().axes) == 3


def test_stability_equals_refitting(model, x, top):
    examples, negatives = toys.bright(12), toys.noise(14)
    result = vt.concept_stability(
        model, "first", examples, negatives, x, top, sizes=[3, 11], added=[14], repeats=4
    )

    def refit(images):
        with warnings.catch_warnings(action="ignore"):
            cavs = vt.fit_cavs(model, "first", {"c": images}, negatives)
        return vt.ConceptAttribution(model, "first", cavs).score(x, top).mean()

    close(result.reference, refit(examples))
    close(result.noisier.attribution[0], [refit(torch.cat([examples, negatives]))] * 4)
    leave_one_out = torch.stack([refit(examples[torch.arange(12) != i]) for i in range(12)])
    assert ((result.fewer.attribution[1, :, None] - leave_one_out).abs().amin(1) < 1e-5).all()
    assert result.fewer.cosine[0].mean() < result.fewer.cosine[1].mean() < 1
    assert "enough" in result.plot().get_suptitle()


def test_stability_needs_enough_examples(model, x):
    with pytest.raises(ValueError, match="at least 6 examples"):
        vt.concept_stability(model, "first", toys.bright(3), toys.noise(14), x, 0)
