import numpy as np
import pytest
import torch
from captum.attr import Saliency

from captum_vtcav import ClassActivationMap, MetaCAMEnsemble, ROADMetric
from captum_vtcav.cams import metacam
from captum_vtcav.cams.members import road_weights
from tests import plain
from tests.toys import close

MEMBERS = ["gradcam_elementwise", "layercam", "fullgrad"]
GROUPS = {"P": ["layercam"], "Q": ["fullgrad", "eigencam"], "R": ["gradcam_elementwise"]}
TOP_K = [15, 30, 100]


class Fixed:
    def __init__(self, value):
        self.value = value

    def attribute(self, inputs, target):
        return torch.full_like(inputs, self.value)


def scaled(values):
    return (values - values.min()) / (values.max() - values.min())


def member_maps(model, image, target):
    return torch.cat(
        [ClassActivationMap(model, "first", m).attribute(image, target)[0] for m in MEMBERS]
    )


def test_consensus_keeps_the_top_k_with_the_best_road(model, x, top):
    total = scaled(member_maps(model, x[1:2], top).sum(0))
    cuts = [total * (total >= np.percentile(total, 100 - k)) for k in TOP_K]
    curve = torch.stack([plain.road(model, x[1], cut, top) for cut in cuts])
    ensemble = MetaCAMEnsemble(model, "first", MEMBERS, top_k=TOP_K, noise=0)
    result = ensemble.explain(x, top)
    close(result.curves["MetaCAM"][1], curve, 1e-4)
    assert result.k[1] == TOP_K[curve.argmax()]
    close(result.maps[1, 0], cuts[curve.argmax()])
    close(ensemble.attribute(x, top), result.maps)
    close(result.score, ROADMetric(model, noise=0).score(x, result.maps, top))
    alone = ROADMetric(model, noise=0).threshold(x, result.members["layercam"], top, top_k=TOP_K)
    close(result.curves["layercam"], alone.curves)
    assert list(result.tuned) == ["MetaCAM", *MEMBERS, "random control"]
    assert len(result.plot_curves().axes[0].get_legend().get_texts()) == 5
    assert len(result.to_frame()) == 15


@pytest.mark.parametrize("fusion", ["mean", "road", "road_minmax", "road_exp", "road_softmax"])
def test_means(model, x, top, fusion):
    maps = member_maps(model, x[:1], top)
    scores = ROADMetric(model).score(x[[0, 0, 0]], maps, top)
    weights = (
        road_weights(scores[None], torch.ones(1, 3).bool(), fusion)[0]
        if fusion != "mean"
        else torch.ones(3)
    )
    found = MetaCAMEnsemble(model, "first", MEMBERS, fusion).attribute(x[:1], top)
    close(found[0, 0], scaled((weights.view(3, 1, 1) * maps).sum(0)), 1e-3)


def test_road_weights():
    scores, valid = torch.tensor([[0.03, -0.01, 0.02, 9]]), torch.tensor([[True] * 3 + [False]])
    for fusion, expected in {
        "road": torch.tensor([0.03, 0, 0.02]),
        "road_minmax": torch.tensor([1, 0, 0.75]),
        "road_exp": torch.tensor([0.03, -0.01, 0.02]).exp(),
        "road_softmax": torch.tensor([30.0, -10, 20]).softmax(0),
    }.items():
        weights = road_weights(scores, valid, fusion)[0]
        close(weights / weights.sum(), [*(expected / expected.sum()), 0], 1e-6)
    assert road_weights(-scores.abs(), valid, "road").tolist() == [[1, 1, 1, 0]]


def test_captum_members_and_dropped_ones(model, x, top):
    members = [Saliency(model), Fixed(1.0), Fixed(torch.nan)]
    result = MetaCAMEnsemble(model, "first", members, top_k=100).explain(x, top)
    assert result.dropped[0] == {"Fixed": "its map is constant", "Fixed 2": "its map is not finite"}
    saliency = Saliency(model).attribute(x.clone().requires_grad_(), top)
    close(result.maps[2, 0], scaled(saliency[2].sum(0)))
    with pytest.raises(ValueError, match=r"no valid member for row 0.*constant"):
        MetaCAMEnsemble(model, "first", members[1:]).attribute(x, top)


def test_member_lists_and_bad_arguments(model):
    assert len(MetaCAMEnsemble(model, "first").members) == 8
    assert len(MetaCAMEnsemble(model, "first", "all").members) == 11
    for options, message in [
        ({"methods": []}, "at least one member"),
        ({"methods": ["gradkam"]}, "Unknown CAM method"),
        ({"methods": [Saliency]}, "attribution object"),
        ({"fusion": "median"}, "Unknown fusion"),
        ({"top_k": 101}, "top_k"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            MetaCAMEnsemble(model, "first", **options)


def test_search_scores_every_combination_and_cres_add(model, x, top):
    ensemble = MetaCAMEnsemble(model, "first", top_k=TOP_K)
    first, second = (ensemble.search(x[row, None], top, groups=GROUPS) for row in range(2))
    scores = {}
    for combination in first.combinations:
        methods = [member for group in combination for member in GROUPS[group]]
        alone = MetaCAMEnsemble(model, "first", methods, top_k=TOP_K)
        scores[combination] = float(alone.explain(x[:1], top, score_members=False).score_together)
    close(first.scores[0], list(scores.values()))
    assert len(scores) == 7
    assert scores[first.best] == pytest.approx(max(scores.values()), abs=1e-6)
    assert first.to_frame().combination[0] == "+".join(first.best)
    assert list(first.best_methods) == [m for group in first.best for m in GROUPS[group]]
    median = np.median(list(scores.values()))
    both = ensemble.search(x[:2], top, groups=GROUPS)
    for group in GROUPS:
        close(first.cre[group], sum(v - median for k, v in scores.items() if group in k))
        close(sum([first, second]).cre[group], first.cre[group] + second.cre[group])
        close(both.cre[group], first.cre[group] + second.cre[group])
    assert sum(bar.get_height() for bar in both.plot_winning_k().axes[0].patches) == 14
    assert len(both.plot().axes[0].patches) == 3


def test_search_uses_the_papers_groups(model, x, top):
    study = MetaCAMEnsemble(model, "first", top_k=30).search(x[:1], top)
    assert study.scores.shape == (1, 63)
    assert study.groups["D"] == ["ablationcam", "scorecam"]


def test_an_interrupted_search_keeps_its_work_and_resumes(model, x, top, monkeypatch):
    ensemble = MetaCAMEnsemble(model, "first", top_k=TOP_K)
    whole, threshold, calls = ensemble.search(x[:1], top, groups=GROUPS), metacam.threshold, []

    def interrupted(*args):
        calls.append(args)
        if len(calls) == 5:
            raise KeyboardInterrupt
        return threshold(*args)

    monkeypatch.setattr(metacam, "threshold", interrupted)
    with pytest.warns(UserWarning, match="3 of 7"):
        partial = ensemble.search(x[:1], top, groups=GROUPS)
    close(partial.scores[0, :3], whole.scores[0, :3])
    assert len(partial.to_frame()) == 3
    with pytest.raises(ValueError, match="resume="):
        partial.plot()
    close(ensemble.search(x[:1], top, groups=GROUPS, resume=partial).scores, whole.scores)
    assert len(calls) == 5 + 1 + 4
    assert not partial.complete
    with pytest.raises(ValueError, match="other images"):
        ensemble.search(x[1:2], top, groups=GROUPS, resume=partial)
