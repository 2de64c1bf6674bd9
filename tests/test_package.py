"""The package as users install it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import captum_vtcav

ROOT = Path(__file__).parent.parent


def python(*arguments, **options):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_the_demo_runs_outside_the_checkout(route, tmp_path):
    if route == "wheel":
        python("-m", "build", "--outdir", tmp_path, ROOT)
        source = next(tmp_path.glob("*.whl"))
    elif (ROOT / ".git").exists():
        source = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("not a git checkout")
    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--target", site, source)
    assert [path.name for path in site.iterdir() if "dist-info" not in path.name] == [
        "captum_vtcav"
    ]
    sources = {path.relative_to(ROOT) for path in (ROOT / "captum_vtcav").glob("**/*.py")}
    extras = {Path("captum_vtcav/py.typed"), Path("captum_vtcav/widgets/dashboard.py")}
    assert all((site / path).is_file() for path in sources | extras)

    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    printed = python("-m", "captum_vtcav.demo", **options)
    peaks = dict(re.findall(r"(\w+): the map .* peaks at ([\d.]+)", printed))
    assert float(peaks["striped"]) > 0.4
    assert float(peaks["dotted"]) < 0.15
    assert Image.open(tmp_path / "demo.png").width > 800


def test_importing_loads_no_optional_library():
    script = "import sys, captum_vtcav; print({'ipywidgets', 'pandas', 'timm'} & set(sys.modules))"
    assert python("-c", script, cwd=ROOT).strip() == "set()"


def test_the_reference_names_the_whole_api():
    reference = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in captum_vtcav.__all__ if f"`{name}" not in reference] == []
