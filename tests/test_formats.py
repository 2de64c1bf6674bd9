"""Files that were written by each released format version."""

import shutil
from pathlib import Path

import torch

from captum_vtcav import CAVSet, VisualTCAV
from captum_vtcav.concepts.scoring import Scorer
from tests.toys import close

FORMATS = Path(__file__).parent / "formats"
EXACT_IMAGES = (torch.arange(2 * 3 * 16 * 16) % 7 / 2).view(2, 3, 16, 16)


def test_cav_file_version_1(model, cavs, x):
    stored = CAVSet.load(FORMATS / "cavs-1.safetensors")
    found, expected = (
        VisualTCAV(model, c).explain(x, layer_baselines="random") for c in (stored, cavs)
    )
    close(found.scores, expected.scores, 1e-4)
    assert stored["first", "bright"].p_value == 0.001
    assert stored.examples["striped"].shape == (4, 64, 64, 3)


def test_checkpoint_version_1(model, tmp_path, monkeypatch):
    vtcav = VisualTCAV(model, CAVSet.load(FORMATS / "cavs-1.safetensors"))
    expected = vtcav.explain_global(EXACT_IMAGES, 1)
    monkeypatch.delattr(Scorer, "attribute")
    folder = shutil.copytree(FORMATS / "checkpoint-1", tmp_path / "run")
    close(vtcav.explain_global(EXACT_IMAGES, 1, checkpoint=folder).scores, expected.scores, 1e-4)
