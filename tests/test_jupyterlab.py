import io
import os
import time

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect
from torchvision.transforms import ToTensor

import captum_vtcav as vt
from captum_vtcav.plots import pictures
from tests.browser import chromium, notebook_page

CELL = """
from torchvision.transforms import ToTensor
from captum_vtcav.widgets import Dashboard
from tests import toys

names = ["cat", "$a_b$", "<b>x</b>", "dog"]
Dashboard(toys.net(), toys.fit(toys.net()), toys.scenes(3), ToTensor(), names)
"""
READ_OVERLAY = """async () => {
    const response = await fetch(document.querySelector('.vtcav-overlay').src);
    return Array.from(new Uint8Array(await response.arrayBuffer()));
}"""


@pytest.mark.skipif(not chromium() and not os.environ.get("CI"), reason="needs Chromium")
def test_the_dashboard_in_jupyterlab_shows_what_the_api_returns(model, cavs, x, tmp_path):
    assert chromium(), "CI must run this test"

    peaks = []

    def assert_shows(page, image, layer, concept, target):
        result = vt.VisualTCAV(model, cavs).explain(image[None], [target], layers=[layer])
        peaks.append(result.scores.max())
        for row, score in enumerate(result.scores.flatten(), 1):
            cell = page.locator(".vtcav-scores tr").nth(row).locator("td").first
            expect(cell).to_have_text(f"{score:.3f}", timeout=30_000)
        values = result.maps[layer][0, concept]
        expected = pictures.overlay(pictures.picture(image), values, (16, 16))
        for _ in range(100):
            shown = np.asarray(Image.open(io.BytesIO(bytes(page.evaluate(READ_OVERLAY)))))
            if np.array_equal(shown, expected):
                break
            time.sleep(0.1)
        assert np.array_equal(shown, expected)

    ranking = model(x)[2].argsort(descending=True).tolist()
    with notebook_page(tmp_path, CELL) as page:
        assert_shows(page, x[0], "second", 0, int(model(x)[0].argmax()))
        page.locator(".vtcav-image").nth(2).click()
        assert_shows(page, x[2], "second", 0, ranking[0])
        page.locator(".vtcav-layer-picker select").select_option("first")
        page.locator(".vtcav-concept-picker select").select_option("striped")
        assert_shows(page, x[2], "first", 1, ranking[0])
        page.locator(".vtcav-class").nth(1).click()
        assert_shows(page, x[2], "first", 1, ranking[1])
        page.get_by_placeholder("Search all classes").fill("<b>x</b> [2]")
        expect(page.locator(".vtcav")).to_contain_text("explaining <b>x</b>")
        expect(page.locator(".vtcav")).to_contain_text("$a_b$")

        picture = Image.fromarray((255 * x[1].sigmoid()).byte().permute(1, 2, 0).numpy())
        picture.save(tmp_path / "mine.png")
        (tmp_path / "broken.png").write_text("no picture")
        uploaded = ToTensor()(picture)
        for name, message in ("mine.png", "mine.png: explaining"), ("broken.png", "Cannot read"):
            with page.expect_file_chooser() as chooser:
                page.locator(".vtcav .widget-upload").click()
            chooser.value.set_files(tmp_path / name)
            expect(page.locator(".vtcav")).to_contain_text(message, timeout=30_000)
            assert_shows(page, uploaded, "first", 1, int(model(uploaded[None]).argmax()))

        page.get_by_text("Scores as CSV").click()
        with page.expect_download() as download:
            page.get_by_text("Download explore.csv").click()
        assert "mine.png,first,striped" in download.value.path().read_text()
    assert min(peaks[:3]) > 0.001
