"""The headline ratios on ResNet-50, each peer run in full."""

import contextlib
import copy
import io
import resource
import time
from unittest.mock import patch

import torch
from captum.attr import IntegratedGradients, LayerIntegratedGradients
from pytorch_grad_cam.metrics.road import ROADCombined
from pytorch_grad_cam.utils.model_targets import (
    ClassifierOutputSoftmaxTarget,
    ClassifierOutputTarget,
)

import captum_vtcav as vt
from captum_vtcav.road.masks import keep_top
from captum_vtcav.widgets import Dashboard
from tests.benchmarks.common import arguments, class_files, load, pretrained, texture_cavs, timed
from tests.test_cams import PEERS

options = arguments(__doc__, parts=["memory", "explain", "floors", "road", "cams", "dashboard"])
data, TARGET = options.data, 340
model, transform = pretrained("resnet50")
x = load(class_files(data, "zebra")[20:21], transform)
cavs = texture_cavs(data, "resnet50", progress=False)


def report(what, ours, other, error=None):
    found = "" if error is None else f", largest difference {error:.0e}"
    print(f"{what}: {ours:.3f} s against {other:.3f} s, {other / ours:.2f}x{found}", flush=True)


def memory():
    vt.MetaCAMEnsemble(model, "layer4", ["fullgrad", "ablationcam"]).explain(
        x, TARGET, progress=False
    )
    vt.VisualTCAV(model, cavs).explain(x)
    print(f"peak memory of the process: {resource.getrusage(0).ru_maxrss / 2**20:.2f} GB")


def explain():
    first, result = timed(lambda: vt.VisualTCAV(model, cavs).explain(x))
    ours, exact = {}, vt.VisualTCAV(model, cavs).explain(x, n_steps=300).scores
    for setting, reduced in ("", None), (" with reduced precision", True):
        vtcav = vt.VisualTCAV(model, cavs, reduced_precision=reduced)
        seconds, found = timed(lambda vtcav=vtcav: vtcav.explain(x), 3)
        ours[setting] = seconds, (found.scores - exact).abs().max()
    targets, blocks = result.targets[0].tolist(), [*model.layer3[2:], *model.layer4]
    print(f"explain, first call: {first:.3f} s")

    def captum():
        for block in blocks:
            for target in targets:
                LayerIntegratedGradients(model, block).attribute(x, target=target)

    def hand_split():
        for index, block in enumerate(blocks):
            tail = torch.nn.Sequential(*blocks[index + 1 :], model.global_pool, model.fc)
            features = output_of(block)
            for target in targets:
                IntegratedGradients(tail).attribute(features, target=target)

    for name, peer in ("LayerIntegratedGradients", captum), ("hand-split tail", hand_split):
        other = timed(peer)[0]
        for setting, (seconds, error) in ours.items():
            report(f"explain{setting}, {name}", seconds, other, error)
    one = twenty = cavs.select(concepts=["striped"])
    for index in range(19):
        name = cavs.concepts[index % 5]
        twenty = twenty.merge(cavs.select(concepts=[name]).rename({name: str(index)}))
    times = [
        [timed(lambda c=c: vt.VisualTCAV(model, c).explain(x))[0] for c in (one, twenty)]
        for _ in range(3)
    ]
    report("one concept, twenty", *map(min, zip(*times, strict=True)))


def output_of(block):
    seen = []
    with torch.no_grad(), block.register_forward_hook(lambda *call: seen.append(call[2])):
        model(x)
    return seen[0]


def floors():
    own, negatives = sorted(data.glob("classes/*/*"))[:100], sorted(data.glob("random/*"))[:100]

    def plain(network, files):
        with torch.no_grad():
            for start in range(0, len(files), 4):
                network(load(files[start : start + 4], transform))

    floor, quiet = timed(lambda: plain(model, own + negatives), 2)[0], {"progress": False}
    vtcav = vt.VisualTCAV(model, cavs.select(["layer4.2"]))
    for what, work in {
        "fit_cavs": lambda: vt.fit_cavs(model, None, {"c": own}, negatives, transform, **quiet),
        "explain_global": lambda: vtcav.explain_global(own + negatives, TARGET, transform, **quiet),
        "discovery at layer4.2": lambda: vt.discover_concepts(
            model, "layer4.2", own, negatives, transform=transform, **quiet
        ),
        "discovery at layer3.5": lambda: vt.discover_concepts(
            model, "layer3.5", own, negatives, transform=transform, **quiet
        ),
    }.items():
        report(f"loading 200 images and one pass, {what}", floor, timed(work)[0])
    small, both = pretrained("resnet18")[0], own + negatives
    floor = timed(lambda: plain(small, both), 2)[0]
    found = timed(
        lambda: vt.discover_concepts(
            small, "layer3.1", both, negatives[:60], transform=transform, **quiet
        )
    )
    report(
        "ResNet-18: 200 images and one pass, discovery on them with 60 negatives", floor, found[0]
    )


def road():
    maps = vt.ClassActivationMap(model, "layer4").attribute(x, TARGET)[:, 0]
    metric, top_k = vt.ROADMetric(model, ties="together", noise=0), range(10, 46)
    peer = ROADCombined([20, 40, 60, 80])

    def peer_score(values):
        return float(peer(x, values.numpy(), [ClassifierOutputSoftmaxTarget(TARGET)], model)[0])

    with patch.object(torch, "randn_like", torch.zeros_like):  # the peer has no switch for noise
        (ours, score), (other, expected) = (
            timed(lambda: metric.score(x, maps, TARGET), 3),
            timed(lambda: peer_score(maps), 2),
        )
        report("one ROAD score", ours, other, abs(score.item() - expected))
        ours, result = timed(lambda: metric.threshold(x, maps, TARGET, top_k=top_k), 2)
        other, curve = timed(lambda: [peer_score(cut[None]) for cut in keep_top(maps, top_k)[0]])
        report("36 thresholds", ours, other, (result.curves[0] - torch.tensor(curve)).abs().max())


def cams():
    def peer_map(name, layer="layer4"):
        other = copy.deepcopy(model)
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            cam = PEERS[name](other, [other.get_submodule(layer)])
            return timed(lambda: torch.tensor(cam(x.clone(), [ClassifierOutputTarget(TARGET)])))

    def our_map(name, layer="layer4"):
        return timed(lambda: vt.ClassActivationMap(model, layer, name).attribute(x, TARGET)[:, 0])

    ten = [name for name in PEERS if name != "scorecam"]
    together = timed(lambda: vt.MetaCAMEnsemble(model, "layer4", ten, "mean").attribute(x, TARGET))
    peers = {name: peer_map(name) for name in PEERS}
    error = max((our_map(n)[1] - peers[n][1]).abs().max() for n in ten if "eigen" not in n)
    report("ten CAMs", together[0], sum(peers[name][0] for name in ten), error)
    ours, found = our_map("scorecam")
    report("ScoreCAM", ours, peers["scorecam"][0], (found - peers["scorecam"][1]).abs().max())
    for name in ten[:6]:
        error = (our_map(name, "layer3.4")[1] - peer_map(name, "layer3.4")[1]).abs().max()
        print(f"{name} at layer3.4: largest difference {error:.0e}")


def dashboard():
    def until(condition, action):
        start, result = time.perf_counter(), action()
        while not condition(result):
            time.sleep(0.002)
        return time.perf_counter() - start, result

    files = class_files(data, "zebra")[:10]
    for images in files, files * 200:
        seconds, board = until(
            lambda board: len(board.panels["Explore"].overlay.value),
            lambda images=images: Dashboard(model, cavs, images, transform),
        )
        print(f"first map with {len(images)} images: {seconds:.3f} s")
        board.wait()
    scores = board.panels["Explore"].scores
    for name, value in (
        ("concept", "dotted"),
        ("opacity", 0.3),
        ("target", 7),
        ("target", 8),
        ("target", 7),
    ):
        seconds, _ = until(
            lambda _: "…" not in scores.value,
            lambda n=name, v=value: setattr(board.selection, n, v),
        )
        print(f"{name} = {value}: {seconds:.3f} s")
    board.wait()


for part in options.parts:
    globals()[part]()
