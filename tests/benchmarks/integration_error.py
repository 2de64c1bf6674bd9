"""The default effort and fixed step counts against 300 steps, and the baselines against zero.

These are Tables 4 and 6 of the Visual-TCAV paper, over the seven default layers.
"""

import torch
from scipy.stats import spearmanr

from captum_vtcav import VisualTCAV
from tests.benchmarks.common import PAPER_MODELS, arguments, photos, pretrained, texture_cavs

options = arguments(__doc__, PAPER_MODELS, per_class=1, first=10)
OWN_TEXTURE = range(5)  # the classes and concepts are listed in matching order


def report(model, setting, found, reference):
    error = (found - reference).abs()
    concept = torch.tensor(OWN_TEXTURE).repeat_interleave(options.per_class)
    own = torch.arange(len(found)), slice(None), concept
    rho = spearmanr(found[own].flatten(), reference[own].flatten()).statistic
    print(
        f"| {model} | {setting} | {error.mean():.5f} | {error.max():.4f} "
        f"| {error[own].mean():.5f} | {rho:.4f} |",
        flush=True,
    )


print("| Model | Setting | Mean error | Worst | Mean, own texture | Spearman, own texture |")
for name in options.models:
    model, transform = pretrained(name)
    cavs = texture_cavs(options.data, name, progress=False)
    vtcav = VisualTCAV(model, cavs)
    x, labels = photos(options.data, transform, options.per_class, options.first)
    targets = [[label] for label in labels]
    reference = vtcav.explain(x, targets, n_steps=300).scores[..., 0]
    default = vtcav.explain(x, targets).scores[..., 0]
    report(name, "default", default, reference)
    reduced = VisualTCAV(model, cavs, reduced_precision=True).explain(x, targets).scores[..., 0]
    report(name, "reduced precision", reduced, reference)
    for steps in (20, 50):
        found = vtcav.explain(x, targets, n_steps=steps).scores[..., 0]
        report(name, f"{steps} steps", found, reference)
    for baseline in ("mean", "random"):
        found = vtcav.explain(x, targets, layer_baselines=baseline).scores[..., 0]
        report(name, f"{baseline} baseline", found, default)
