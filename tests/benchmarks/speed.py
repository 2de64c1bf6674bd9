"""Every public call beside its peer and its floor, the model passes that it cannot avoid.

Each row gives the first and a later call, both over the floor, the peer over the later call, the
peak memory above the start, and the largest difference from the peer's result. A peer runs on one
image, class or threshold; where there are more, its time is scaled up and marked with *.
A call takes fewer images than asked if they would overrun `--seconds`, and is left out if one would
take ten times that.
"""

import contextlib
import io
import threading
import time
import warnings
from functools import cache
from itertools import pairwise, product
from statistics import mean, median

import psutil
import torch

from tests.benchmarks.cases import AT_A_LAYER, CALLS
from tests.benchmarks.common import arguments, timed
from tests.benchmarks.floors import Bench

SIX_MODELS = ["resnet18", "resnet50", "vgg16", "densenet121", "convnext", "vit"]
COLUMNS = "Model|px|N|Call|Layer|First s|Later s|First/floor|Later/floor|Peer/later|MB|Error"


@contextlib.contextmanager
def peak_memory(device):
    """Yields a list that ends up holding the peak above the start, in MB."""
    process, done, peak = psutil.Process(), threading.Event(), [0]

    def used():
        return process.memory_info().rss if device == "cpu" else torch.cuda.memory_allocated()

    def watch(start):
        while not done.wait(0.01):
            peak[0] = max(peak[0], (used() - start) / 2**20)

    thread = threading.Thread(target=watch, args=[used()])
    thread.start()
    try:
        yield peak
    finally:
        done.set()
        thread.join()


@cache
def time_peer(peer, b):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        seconds, result = timed(lambda: peer(b))
        seconds = min(seconds, timed(lambda: peer(b))[0]) if seconds < 0.3 else seconds
    time.sleep(0.15)  # NumPy's threads spin for a while, which would slow the next call
    return seconds, result


def measure(b, case, with_peer):
    with b.counted(), peak_memory(b.device) as peak:
        first, (call, result) = timed(lambda: (call := case.build(), call()))
    # Calls and floors take turns, since a shared machine's speed changes by the second.
    times, floors = [first], [case.floor()]
    for _ in range(min(5, int(2.5 / first))):
        times.append(timed(call)[0])
        floors.append(case.floor())
    around = [floors[0], *(mean(pair) for pair in pairwise(floors))]
    ratios = [seconds / floor for seconds, floor in zip(times, around, strict=True)]
    later, versus, error = median(times[1:] or times), "", ""
    if with_peer:
        try:
            seconds, other = time_peer(case.peer, b)
        except (AssertionError, ValueError, RuntimeError, AttributeError):
            versus = "fails"
        else:
            repeats = case.peer_repeats * len(b.x)
            versus = f"{seconds * repeats / later:.1f}" + "*" * (repeats > 1)
            error = f"{case.error(result, other):.0e}" if case.error else ""
    over = f"{ratios[0]:.2f}", f"{median(ratios[1:] or ratios):.2f}"
    return f"{first:.3f}", f"{later:.3f}", *over, versus, f"{peak[0]:.0f}", error


def rows(b, call, depth, options):
    layer = b.cavs.layers[0 if depth == "early" else -1]
    case, passes = CALLS[call](b, layer), options.seconds / b.pass_seconds
    if case.fixed + case.effort > 10 * passes:
        return
    with_peer = case.peer and options.peers and case.peer_effort < 10 * passes
    for count in sorted({max(1, min(n, int(passes / case.effort))) for n in options.counts}):
        b.take(count)
        yield count, measure(b, case, with_peer)


def main():
    options = arguments(
        __doc__,
        SIX_MODELS,
        calls=list(CALLS),
        sizes=[224, 512],
        counts=[1, 200],
        layers=["early", "late"],
        seconds=2.0,
        peers=1,
        device="cuda" if torch.cuda.is_available() else "cpu",
    )
    warnings.simplefilter("ignore")
    print(COLUMNS)
    for size, name in product(options.sizes, options.models):
        b = Bench(options.data, name, size, options.device)
        time_peer.cache_clear()
        for call, depth in product(options.calls, options.layers):
            if depth == options.layers[-1] or call in AT_A_LAYER:
                for count, cells in rows(b, call, depth, options):
                    shown = depth if call in AT_A_LAYER else ""
                    print(name, size, count, call, shown, *cells, sep="|", flush=True)


if __name__ == "__main__":
    main()
