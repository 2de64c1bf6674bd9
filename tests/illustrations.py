"""Refresh the notebooks' stored outputs and the README's pictures, from the demo's images."""

import base64
import io
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from PIL import Image

from tests.browser import ROOT, notebook_page

DASHBOARD = """
from captum_vtcav import fit_cavs
from captum_vtcav.demo import samples
from captum_vtcav.widgets import Dashboard

model, transform, names = samples.classifier()
layers = ["layer2.1", "layer3.0", "layer3.1", "layer4.0", "layer4.1"]
concepts = {kind: samples.textures(kind) for kind in samples.TEXTURES}
cavs = fit_cavs(model, layers, concepts, samples.random_crops(), transform, progress=False)
photos = [samples.photo(n) for n in ("astronaut", "coins", "chelsea", "coffee", "rocket", "brick")]
dashboard = Dashboard(model, cavs, photos, transform, names)
selection = dashboard.selection
selection.image, selection.layer, selection.concept = 1, "layer2.1", "dotted"
dashboard.wait()
"""


def as_jpeg(png):
    """Photos make PNGs ten times the size."""
    buffer = io.BytesIO()
    Image.open(io.BytesIO(png)).convert("RGB").save(buffer, "JPEG", quality=82, subsampling=0)
    return buffer.getvalue()


def refresh(path):
    notebook, start = nbformat.read(path, 4), time.perf_counter()
    NotebookClient(notebook, record_timing=False, store_widget_state=False).execute()
    for cell in notebook.cells:
        outputs = cell.get("outputs", [])
        outputs[:] = [output for output in outputs if output.get("name") != "stderr"]
        for data in (output.get("data", {}) for output in outputs):
            data.pop("application/vnd.jupyter.widget-view+json", None)
            if len(data.get("image/png", "")) > 80_000:
                png = base64.b64decode(data.pop("image/png"))
                data["image/jpeg"] = base64.b64encode(as_jpeg(png)).decode()
    nbformat.write(notebook, path)
    print(f"{path.name}: {time.perf_counter() - start:.0f} s, {path.stat().st_size // 1000} kB")


if __name__ == "__main__":
    for path in sorted((ROOT / "notebooks").glob("*.ipynb")):
        refresh(path)
    with (
        tempfile.TemporaryDirectory() as folder,
        notebook_page(Path(folder), DASHBOARD, 960) as page,
    ):
        page.wait_for_timeout(2000)
        (ROOT / "docs/images/dashboard.jpg").write_bytes(
            as_jpeg(page.locator(".vtcav").screenshot())
        )
