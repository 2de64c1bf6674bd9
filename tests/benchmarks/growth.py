"""Time and peak memory as images and steps grow. Each case runs in a fresh process."""

import multiprocessing
import resource
import warnings
from itertools import cycle, islice
from statistics import mean

import captum_vtcav as vt
from tests.benchmarks.common import arguments, load, pretrained, timed


def run(data, call, size):
    warnings.simplefilter("ignore")
    model, transform = pretrained("resnet18")
    own, other = sorted(data.glob("classes/*/*")), sorted(data.glob("random/*"))

    def fit(count):
        examples, negatives = (list(islice(cycle(files), count // 2)) for files in (own, other))
        return vt.fit_cavs(model, None, {"c": examples}, negatives, transform, progress=False)

    vtcav, files = vt.VisualTCAV(model, fit(20)), list(islice(cycle(own), size))
    work = {
        "fit_cavs": lambda: fit(size),
        "explain_global": lambda: vtcav.explain_global(
            files, 340, transform, layers=["layer4.1"], progress=False
        ),
        "n_steps": lambda: vtcav.explain(
            load(own[:1], transform), [918], n_steps=size, layers=["layer3.1"]
        ),
    }
    return timed(work[call])[0], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


if __name__ == "__main__":
    data = arguments(__doc__).data
    for call, (few, many) in {
        "fit_cavs": (500, 5000),
        "explain_global": (500, 5000),
        "n_steps": (100, 1000),
    }.items():
        # A short run is at the mercy of the machine's load, so it is made twice on either side.
        order = [few, few, many, few, few]
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            runs = [pool.apply(run, (data, call, size)) for size in order]
        large, small = runs.pop(2), [mean(column) for column in zip(*runs, strict=True)]
        print(
            f"{call}, {few} to {many}: time {large[0] / small[0]:.1f}x, "
            f"peak memory {small[1]:.0f} to {large[1]:.0f} MB, {large[1] / small[1]:.2f}x"
        )
