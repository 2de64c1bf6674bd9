"""Explain a photo of an astronaut: are the flag's stripes seen, and are there any dots?"""

from __future__ import annotations

import argparse
from pathlib import Path

from captum_vtcav import VisualTCAV, fit_cavs


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m captum_vtcav.demo", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("demo.png"), help="the figure's file")
    output = parser.parse_args().output
    if not output.parent.is_dir():
        parser.error(f"the folder {output.parent} does not exist")
    try:
        from captum_vtcav.demo import samples
    except ModuleNotFoundError as error:
        parser.error(f"{error}. Install the demo extra: pip install '.[demo]' in a clone.")

    model, transform, names = samples.classifier()
    concepts = {kind: samples.textures(kind) for kind in ("striped", "dotted")}
    layers = ["layer3.0", "layer3.1", "layer4.0", "layer4.1"]
    cavs = fit_cavs(model, layers, concepts, samples.random_crops(), transform)
    result = VisualTCAV(model, cavs, names).explain(samples.photo("astronaut"), transform=transform)

    print(result, end="\n\n")
    for concept, peak in zip(result.concepts, result.presence[0, -1].tolist(), strict=True):
        print(f"{concept}: the map at {layers[-1]} peaks at {peak:.2f}")
    result.plot().savefig(output, dpi=150)
    print(f"Saved {output}")


if __name__ == "__main__":
    main()
