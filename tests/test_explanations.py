import io

import matplotlib.pyplot as plt
import numpy as np
import pytest
import scipy.stats
import torch

from captum_vtcav import ConceptAttribution, VisualTCAV
from captum_vtcav.plots import pictures
from tests import toys
from tests.toys import close

NAMES = ["cat, moggy", "$a_b", "<b>x</b>", "=1+1"]


def test_explain_takes_the_top_three_and_equals_single_calls(model, cavs, x):
    result = VisualTCAV(model, cavs).explain(x)
    top = model(x).softmax(1).topk(3)
    assert torch.equal(result.targets, top.indices)
    close(result.probabilities, top.values)
    for index, layer in enumerate(cavs.layers):
        for rank in range(3):
            single = ConceptAttribution(model, layer, cavs).score(x, top.indices[:, rank])
            close(result.scores[:, index, :, rank], single)
    row = result.to_frame().query("image == 2 and layer == 'second' and concept == 'bright'")
    close(row.score.tolist(), result.scores[2, 1, 0])


def test_targets_by_name_or_per_image(model, cavs, x):
    vtcav = VisualTCAV(model, cavs, NAMES)
    assert vtcav.explain(x, ["Moggy", 3]).targets.tolist() == [[0, 3]] * 3
    assert vtcav.explain(x, [[0], [1], ["=1+1"]]).targets.tolist() == [[0], [1], [3]]
    with pytest.raises(ValueError, match="No class is called 'dog'"):
        vtcav.explain(x, ["dog"])
    with pytest.raises(ValueError, match="2 class names for the model's 4"):
        VisualTCAV(model, cavs, NAMES[:2]).explain(x)


def test_global_scores_mean_and_interval(model, cavs, top):
    images = toys.scenes(7)
    result = VisualTCAV(model, cavs).explain_global(iter(images), top)
    close(result.scores, VisualTCAV(model, cavs).explain(images, [top]).scores[..., 0])
    close(result.mean, result.scores.mean(0))
    expected = scipy.stats.ttest_1samp(result.scores[:, 1, 0], 0).confidence_interval()
    close(result.interval[1, 0], list(expected))
    assert torch.equal(result.predictions, model(images).argmax(1))


def test_global_can_keep_only_images_with_the_concept(model, cavs, top):
    images = torch.cat([toys.bright(3, seed=8), toys.noise(4, seed=8) / 2])
    result = VisualTCAV(model, cavs).explain_global(images, top, min_presence=0.8)
    assert result.kept[:, 0].tolist() == [True] * 3 + [False] * 4
    close(result.mean[:, 0], result.scores[:3, :, 0].mean(0))
    empty = VisualTCAV(model, cavs).explain_global(images[3:], top, min_presence=0.8)
    assert empty.mean.tolist() == [[0, 0], [0, 0]]
    assert "n = 0" in empty.plot().axes[0].get_legend().get_texts()[0].get_text()


def test_users_text_stays_text(model, cavs, x):
    renamed = cavs.rename({"bright": "$\\bad$ <i>", "striped": "_under"})
    vtcav = VisualTCAV(model, renamed, NAMES)
    for result in vtcav.explain(x, NAMES), vtcav.explain_global(x, "<b>x</b>"):
        svg = io.StringIO()
        with plt.rc_context({"svg.fonttype": "none"}):
            result.plot().savefig(svg, format="svg")
        assert "$\\bad$ &lt;i&gt;" in svg.getvalue()
        assert "_under" in svg.getvalue()
        assert "&lt;b&gt;x" in result._repr_html_()
    assert not plt.get_fignums()


def test_maps_are_drawn_on_a_fixed_scale():
    base, ramp = np.zeros((4, 4, 3), np.uint8), torch.linspace(0, 1, 16).view(4, 4)
    full, faint = (pictures.overlay(base, m, (4, 4), 1) for m in (ramp, ramp / 100))
    assert full[-1, -1].tolist() == list(plt.colormaps["turbo"](1.0, bytes=True)[:3])
    assert np.abs(faint.astype(int) - full[0, 0]).max() < 20


@pytest.mark.parametrize(
    ("mean", "std"), [([0], [1]), ([0.5], [0.5]), ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]
)
def test_normalised_tensors_show_in_natural_colours(mean, std):
    pixels = torch.randint(60, 190, (3, 9, 9), generator=torch.Generator().manual_seed(0))
    image = (pixels / 255 - torch.tensor(mean).view(-1, 1, 1)) / torch.tensor(std).view(-1, 1, 1)
    assert np.array_equal(pictures.picture(image), pixels.permute(1, 2, 0))
