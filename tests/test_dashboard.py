import csv
import io
import threading
from datetime import datetime

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Dataset
from torchvision.transforms import ToTensor
from traitlets import TraitError

import captum_vtcav as vt
from captum_vtcav.plots import pictures
from captum_vtcav.widgets import Dashboard
from captum_vtcav.widgets.cache import Cache
from tests import toys
from tests.toys import close, text_of

NAMES = ["cat", "$a_b", "<b>x</b>", "=1+1"]


def upload(dashboard, name, content):
    dashboard.chooser.upload.value = (
        {
            "name": name,
            "content": memoryview(content),
            "type": "",
            "size": len(content),
            "last_modified": datetime.now(),
        },
    )


def shown_overlay(dashboard):
    return np.asarray(Image.open(io.BytesIO(dashboard.wait().panels["Explore"].overlay.value)))


def expected_overlay(model, cavs, image, layer, concept, opacity):
    values = vt.ConceptMap(model, layer, cavs).attribute(image[None])[0, concept]
    return pictures.overlay(pictures.picture(image), values, (16, 16), opacity)


@pytest.mark.parametrize("background", [True, False])
def test_explore_shows_the_apis_picture_and_numbers(model, cavs, x, background):
    dashboard, changes = Dashboard(model, cavs, x, class_names=NAMES, background=background), []
    selection = dashboard.selection
    selection.observe(lambda change: changes.append(change["name"]))
    selection.target, selection.image, selection.layer, selection.concept = (
        "=1+1",
        2,
        "first",
        "striped",
    )
    for step in range(30):
        selection.opacity = step / 30
    assert np.array_equal(
        shown_overlay(dashboard), expected_overlay(model, cavs, x[2], "first", 1, 29 / 30)
    )
    table = dashboard.to_frame().query("target == 3")
    expected = vt.VisualTCAV(model, cavs).explain(x[2:], [3]).scores.flatten()
    close(table.score.tolist(), expected)
    assert f"{expected[1]:.3f}" in dashboard.panels["Explore"].scores.value
    assert changes[:4] == ["target", "image", "layer", "concept"]
    assert not plt.get_fignums()


def test_a_bad_selection_is_refused_and_the_old_one_kept(model, cavs, x):
    selection = Dashboard(model, cavs, x).wait().selection
    before = repr(selection)
    for name, value in {
        "image": 3,
        "layer": "stem",
        "concept": "?",
        "target": 4,
        "members": ["?"],
        "tab": "?",
    }.items():
        with pytest.raises(TraitError):
            setattr(selection, name, value)
    assert repr(selection) == before


def test_a_slow_result_never_replaces_a_newer_one(model, cavs, x):
    entered, release = threading.Event(), threading.Event()

    def stall(module, args):
        if torch.equal(args[0][0], x[1]):
            entered.set()
            release.wait(20)

    model.register_forward_pre_hook(stall)
    dashboard = Dashboard(model, cavs, x).wait()
    dashboard.selection.image = 1
    assert entered.wait(20)
    dashboard.selection.image, dashboard.selection.concept = 0, "striped"
    live = dashboard.panels["Explore"].overlay.value
    release.set()
    assert np.array_equal(
        shown_overlay(dashboard), expected_overlay(model, cavs, x[0], "second", 1, pictures.OPACITY)
    )
    assert dashboard.panels["Explore"].overlay.value == live


def test_errors_show_in_the_panel_which_stays_usable(model, cavs, x):
    def fail(module, args):
        raise RuntimeError("<boom>")

    dashboard = Dashboard(model, cavs, x).wait()
    with model.register_forward_pre_hook(fail):
        dashboard.selection.image = 1
        assert "RuntimeError: &lt;boom&gt;" in text_of(dashboard.wait())
    dashboard.selection.image = 2
    assert "boom" not in text_of(dashboard.wait())
    assert set(dashboard.to_frame().image) == {"image 2"}


def test_uploads_and_an_empty_list(model, cavs):
    dashboard, file = Dashboard(model, cavs, [], ToTensor()).wait(), io.BytesIO()
    assert "There are no images" in text_of(dashboard)
    picture = Image.effect_noise((16, 16), 90).convert("RGB")
    picture.save(file, "PNG")
    for name in "first.png", "second.png":
        upload(dashboard, name, file.getvalue())
        assert set(dashboard.to_frame().image) == {name}
    upload(dashboard, "<bad>.png", file.getvalue()[:60])
    assert "Cannot read the image &lt;bad&gt;.png" in text_of(dashboard.wait())
    assert dashboard.selection.image == 1
    expected = expected_overlay(model, cavs, ToTensor()(picture), "second", 0, pictures.OPACITY)
    assert np.array_equal(shown_overlay(dashboard), expected)


def test_only_the_visible_images_are_read(model, cavs, x):
    class Many(Dataset):
        read = frozenset()

        def __len__(self):
            return 2000

        def __getitem__(self, index):
            self.read |= {index}
            return x[0]

    images = Many()
    Dashboard(model, cavs, images).wait()
    assert images.read == set(range(8))


def test_global_filters_and_the_way_back_to_explore(model, cavs, top):
    images, labels = toys.scenes(12), [top] * 7 + [(top + 1) % 4] * 5
    dashboard = Dashboard(model, cavs, images, labels=labels).wait()
    panel, dashboard.selection.tab = dashboard.panels["Global"], "Global"
    panel.start.click()
    dashboard.wait()
    expected = vt.VisualTCAV(model, cavs).explain_global(images[:7], top)
    close(panel.result.interval, expected.interval)
    assert f"{expected.mean[1, 0]:.3f}" in panel.table.value
    panel.extremes[1].widget.children[0].children[1].click()
    selection = dashboard.selection
    assert (selection.tab, selection.image) == ("Explore", expected.scores[:, 1, 0].argmin())
    panel.only_class.value, panel.only_misclassified.value = False, True
    dashboard.wait().panels["Global"].start.click()
    wrong = (model(images).argmax(1) != torch.tensor(labels)).nonzero()[:, 0]
    assert dashboard.wait().panels["Global"].result.names == [f"image {index}" for index in wrong]


def test_cancel_keeps_what_is_done_and_resume_finishes(model, cavs):
    images, armed = toys.scenes(24), [True]
    dashboard = Dashboard(model, cavs, images).wait()
    panel = dashboard.panels["Global"]

    def cancel_midway(module, args):
        if torch.equal(args[0][0], images[8]) and armed:
            armed.clear()
            panel.status.children[-1].click()

    model.register_forward_pre_hook(cancel_midway)
    panel.start.click()
    dashboard.wait().selection.concept = "striped"
    assert len(dashboard.wait().panels["Global"].result.scores) == 8
    panel.status.children[-1].click()
    assert len(dashboard.wait().panels["Global"].result.scores) == 24


def test_cams_work_without_cavs(model, x, top):
    dashboard = Dashboard(model, None, x).wait()
    panel = dashboard.panels["CAMs"]
    panel.switches["fullgrad"].value, panel.switches["eigencam"].value = False, True
    members = dashboard.selection.members
    assert (dashboard.selection.layer, members[-2:]) == ("second", ("layercam", "eigencam"))
    expected = vt.MetaCAMEnsemble(model, "second", members).explain(x[:1], top)
    columns = ["k", "road_random_ties", "road_together"]
    close(
        dashboard.to_frame()[columns].to_numpy(float), expected.to_frame()[columns].to_numpy(float)
    )
    assert panel.slider.value == expected.k
    panel.slider.value = 12
    cut = vt.MetaCAMEnsemble(model, "second", members, top_k=12)
    dashboard.wait()
    assert (
        f"k = 12 ({vt.ROADMetric(model, cut).attribute(x[:1], top)[0]:.3f}" in panel.imputed.value
    )
    assert panel.imputed.value.count("<img") == 8
    dashboard.selection.members = []
    assert "at least one member" in text_of(dashboard.wait())


def test_discover_name_keep_and_save(model, tmp_path):
    images, negatives = toys.scenes(12), toys.noise(12)
    dashboard = Dashboard(model, None, images, negatives=negatives)
    dashboard.selection.tab = "Discover"
    panel = dashboard.wait().panels["Discover"]
    panel.count.value = 3
    panel.start.click()
    dashboard.wait()
    panel.names[1].value, panel.path.value = "bars", str(tmp_path / "kept")
    panel.keep[1].click()
    (tmp_path / "kept").write_text("precious")
    panel.save.click()
    assert "exists already" in text_of(dashboard)
    assert (tmp_path / "kept").read_text() == "precious"
    panel.path.value += "2"
    panel.save.click()
    expected = vt.discover_concepts(model, "second", images, negatives, 3)["second", "concept 2"]
    close(vt.CAVSet.load(tmp_path / "kept2")["second", "bars"].direction, expected.direction)
    assert dashboard.kept.concepts == ["bars"]


def test_exports_keep_text_as_text(model, cavs, x, tmp_path):
    dashboard = Dashboard(model, cavs.rename({"bright": "<script>$x"}), x, class_names=NAMES)
    dashboard.selection.target = 3
    for suffix in "png", "csv", "html":
        dashboard.export(tmp_path / f"view.{suffix}")
    rows = list(csv.DictReader((tmp_path / "view.csv").read_text("utf-8-sig").splitlines()))
    assert (rows[0]["class_name"], rows[0]["concept"]) == ("'=1+1", "<script>$x")
    close([float(row["score"]) for row in rows], dashboard.to_frame().score.tolist())
    for page in (tmp_path / "view.html").read_text(), text_of(dashboard):
        assert "&lt;script&gt;$x" in page
        assert "<script>" not in page
        assert "http" not in page.split("base64")[0]
    assert Image.open(tmp_path / "view.png").width > 400


@pytest.mark.parametrize("shape", [(12, 100), (3, 4, 8, 8), (1, 16, 16)])
def test_signals_volumes_and_grey_images(shape):
    model, x = (
        toys.net(channels=shape[0], rank=len(shape) - 1).half().train(),
        toys.scenes(2, shape),
    )
    cavs = toys.fit(model, shape=shape)
    dashboard = Dashboard(model, cavs, x)
    expected = vt.VisualTCAV(model, cavs).explain(x[:1]).scores[..., 0].flatten()
    close(dashboard.to_frame().score[:4].tolist(), expected, 1e-3)
    dashboard.selection.members, dashboard.selection.tab = ["fullgrad"], "CAMs"
    assert list(dashboard.to_frame().method) == ["MetaCAM", "fullgrad", "random control"]


def test_the_cache_is_bounded():
    cache = Cache(max_bytes=50_000, in_view=2)
    for key in range(100):
        cache.put(key, torch.zeros(2000))
        cache.get(0)
    assert cache.bytes <= 50_000
    assert [key for key in range(100) if cache.get(key) is not None] == [0, 96, 97, 98, 99]


def test_multi_label_heads_show_sigmoids(model, cavs, x, top):
    expected = model(x)[0, top].sigmoid()
    close(vt.VisualTCAV(model, cavs, multi_label=True).explain(x).probabilities[0, 0], expected)
    assert f"({expected:.1%})" in text_of(Dashboard(model, cavs, x, multi_label=True).wait())
