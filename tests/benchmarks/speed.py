"""Every public call beside its peer and its floor, the model passes that it cannot avoid.

Each row gives the first and a later call, the later call over the floor, the peer over the later
call, the peak memory above the start, and the largest difference from the peer's result.
Where a peer repeats one step many times, a few steps are timed and scaled up, marked with *.
"""

import contextlib
import copy
import io
import threading
import warnings
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, islice, product

import numpy as np
import psutil
import pytorch_grad_cam as gradcam
import quantus
import torch
from captum.attr import LayerActivation, LayerIntegratedGradients
from pytorch_grad_cam.metrics.road import ROADCombined
from pytorch_grad_cam.utils.model_targets import (
    ClassifierOutputSoftmaxTarget,
    ClassifierOutputTarget,
)
from torchvision import transforms

import captum_vtcav as vt
from captum_vtcav.concepts.integration import Path
from captum_vtcav.model.inputs import Inputs
from captum_vtcav.model.network import Network
from captum_vtcav.model.tail import Tail
from captum_vtcav.road.masks import removal_masks
from captum_vtcav.road.probe import Probe
from tests.benchmarks.common import arguments, class_files, concept_folders, load, pretrained, timed

TARGET = 340
SIX_MODELS = ["resnet18", "resnet50", "vgg16", "densenet121", "convnext", "vit"]
ANY_LAYER = "fit_cavs", "explain", "fullgrad", "ROAD", "ROAD/Quantus"


class Logits(torch.nn.Module):
    """The peers need a bare tensor, and Hugging Face's ViT needs telling about other sizes."""

    def __init__(self, model, **options):
        super().__init__()
        self.model, self.options = model, options

    def forward(self, x):
        output = self.model(x, **self.options)
        return getattr(output, "logits", output)


@dataclass
class Case:
    ours: object
    floor: object
    """Returns seconds, and may use what `counted` saw during our call."""
    peer: object = None
    peer_scale: float = 1
    error: object = None


class Bench:
    def __init__(self, data, name, size, count, device):
        model, transform = pretrained(name)
        self.name, self.data, self.device = name, data, device
        self.model = Logits(model, **{"interpolate_pos_encoding": True} if name == "vit" else {})
        self.model.to(device).eval()
        steps = [transforms.Resize(size), transforms.CenterCrop(size), *transform.transforms[2:]]
        self.transform = transforms.Compose(steps)
        self.files = list(islice(cycle(class_files(data, "zebra")), count))
        self.x = load(self.files, self.transform).to(device)
        self.counts = {}

    @cached_property
    def cavs(self):
        concepts = {k: sorted(v.iterdir())[:5] for k, v in concept_folders(self.data).items()}
        negatives = sorted((self.data / "random").iterdir())[:10]
        return vt.fit_cavs(self.model, None, concepts, negatives, self.transform, progress=False)

    def forward(self, count=None, files=False):
        """Seconds for plain passes over `count` images, at the better of two batch sizes."""
        count = count or len(self.x)

        def passes(size):
            with torch.no_grad():
                x = load(self.files[:1] * size, self.transform) if files else self.x[[0] * size]
                self.model(x.to(self.device))

        sizes = {1, min(count, 4 if self.device == "cpu" else 64)}
        return count * min(timed(lambda size=size: passes(size), 3)[0] / size for size in sizes)

    def tail(self, layer, rows, backwards):
        """Seconds for the layer's share of the multiply-adds: forwards once, then backwards."""
        network = Network(self.model, [layer])
        with torch.no_grad():
            ((_, result),) = network.passes(Inputs.of(self.x[:1]), "everything")
        tail = result.tail(layer)
        return self.forward(4) / 4 * tail.macs / tail.model_macs * (rows + backwards)

    def grad_cam(self, kind, layer):
        def patches(tokens):
            return tokens[:, 1:].unflatten(1, (self.x.shape[-1] // 16, -1)).permute(0, 3, 1, 2)

        model = copy.deepcopy(self.model)
        options = {"reshape_transform": patches} if self.name == "vit" else {}
        return kind(model, [model.get_submodule(layer)], **options)

    def each_batch(self, work):
        return np.concatenate([np.asarray(work(batch)) for batch in self.x.split(8)])


def largest_difference(ours, peer):
    return float(np.abs(np.asarray(ours.cpu()).reshape(np.shape(peer)) - peer).max())


def concept_map(b, layer):
    direction = b.cavs[layer, "striped"].direction
    peer = LayerActivation(b.model, b.model.get_submodule(layer))
    return Case(
        lambda: vt.ConceptMap(b.model, layer, b.cavs).attribute(b.x),
        b.forward,
        lambda: b.each_batch(lambda x: [direction.sum() * peer.attribute(x).sum().cpu()]),
    )


def integration_floor(b, layers):
    return b.forward() + sum(b.tail(k, *b.counts.get(k, (0, 0))) for k in layers)


def concept_attribution(b, layer):
    peer = LayerIntegratedGradients(b.model, b.model.get_submodule(layer))
    return Case(
        lambda: vt.ConceptAttribution(b.model, layer, b.cavs).score(b.x, TARGET),
        lambda: integration_floor(b, [layer]),
        lambda: peer.attribute(b.x[:1], target=TARGET, n_steps=5),
        10 * len(b.x),
    )


def explain(b, _):
    def peer():
        for layer in b.cavs.layers:
            method = LayerIntegratedGradients(b.model, b.model.get_submodule(layer))
            method.attribute(b.x[:1], target=TARGET, n_steps=2)

    vtcav = vt.VisualTCAV(b.model, b.cavs)
    return Case(
        lambda: vtcav.explain(b.x), lambda: integration_floor(b, b.cavs.layers), peer, 75 * len(b.x)
    )


def explain_global(b, layer):
    vtcav = vt.VisualTCAV(b.model, b.cavs)
    return Case(
        lambda: vtcav.explain_global(b.files, TARGET, b.transform, layers=[layer], progress=False),
        lambda: integration_floor(b, [layer]) - b.forward() + b.forward(files=True),
    )


def fit(b, _):
    half = len(b.files) // 2
    sources = {"c": b.files[: half or 1]}, b.files[half:]
    return Case(
        lambda: vt.fit_cavs(b.model, None, *sources, b.transform, progress=False),
        lambda: b.forward(max(2, len(b.files)), files=True),
    )


def discover(b, layer):
    own, negatives = (
        sorted(b.data.glob(f"{folder}/*.jpg"))[: max(4, len(b.x) // 2)]
        for folder in ("classes/*", "random")
    )
    return Case(
        lambda: vt.discover_concepts(
            b.model, layer, own, negatives, transform=b.transform, progress=False
        ),
        lambda: (
            b.forward(len(own + negatives), files=True)
            + b.tail(layer, *b.counts.get(layer, (0, 0)))
        ),
    )


def cam(method, kind, passes):
    def case(b, layer):
        with contextlib.redirect_stdout(io.StringIO()):
            peer = b.grad_cam(kind, layer)
        return Case(
            lambda: vt.ClassActivationMap(b.model, layer, method).attribute(b.x, TARGET),
            lambda: passes * b.forward() + b.tail(layer, 0, len(b.x)),
            lambda: b.each_batch(lambda x: peer(x, [ClassifierOutputTarget(TARGET)] * len(x))),
            error=largest_difference,
        )

    return case


def road_floor(b):
    return b.forward(b.counts.get("imputed", 0) + len(b.x))


def road_peer(b, maps):
    targets = [ClassifierOutputSoftmaxTarget(TARGET)]
    return ROADCombined([20, 40, 60, 80])(b.x[:1], maps[:1, 0].cpu().numpy(), targets, b.model)


def road(b, layer):
    maps = vt.ClassActivationMap(b.model, layer).attribute(b.x, TARGET)
    return Case(
        lambda: vt.ROADMetric(b.model, ties="together").score(b.x, maps, TARGET),
        lambda: road_floor(b),
        lambda: road_peer(b, maps),
        len(b.x),
        lambda ours, peer: largest_difference(ours[:1], peer),
    )


def road_quantus(b, layer):
    """Quantus 0.6's ROAD class fails on colour images, so its imputer runs on our eight masks."""
    maps = vt.ClassActivationMap(b.model, layer).attribute(b.x, TARGET)
    masks = removal_masks(maps[:1, 0].cpu(), [20, 40, 60, 80], "random", 0).flatten(0, 2)

    def peer():
        image = b.x[0].cpu().numpy()
        filled = [quantus.noisy_linear_imputation(image, np.flatnonzero(mask)) for mask in masks]
        with torch.no_grad():
            b.model(torch.tensor(np.stack(filled)).to(b.x))

    return Case(
        lambda: vt.ROADMetric(b.model).score(b.x, maps, TARGET),
        lambda: road_floor(b),
        peer,
        len(b.x),
    )


def metacam(b, layer):
    maps = vt.ClassActivationMap(b.model, layer).attribute(b.x, TARGET)
    return Case(
        lambda: vt.MetaCAMEnsemble(b.model, layer).attribute(b.x, TARGET),
        lambda: road_floor(b) + 2 * b.forward() + b.tail(layer, *b.counts.get(layer, (0, 0))),
        lambda: road_peer(b, maps),
        37 * len(b.x),
    )


def search(b, layer):
    channels = len(b.cavs[layer, "striped"].direction)
    maps = vt.ClassActivationMap(b.model, layer).attribute(b.x, TARGET)
    return Case(
        lambda: vt.MetaCAMEnsemble(b.model, layer).search(b.x, TARGET, progress=False),
        lambda: road_floor(b) + channels * b.forward(),
        lambda: road_peer(b, maps),
        63 * 37 * len(b.x),
    )


CALLS = {
    "fit_cavs": fit,
    "ConceptMap": concept_map,
    "ConceptAttribution": concept_attribution,
    "explain": explain,
    "explain_global": explain_global,
    "discover_concepts": discover,
    "gradcam": cam("gradcam", gradcam.GradCAM, 1),
    "fullgrad": cam("fullgrad", gradcam.FullGrad, 2),
    "ROAD": road,
    "ROAD/Quantus": road_quantus,
    "MetaCAM": metacam,
    "search": search,
}


@contextlib.contextmanager
def counted(b):
    """Count the rows that go through tails and the imputed images, for the floor."""
    finish, sample, imputed = Tail.finish, Path._sample, Probe.imputed
    b.counts = {}

    def add(tail, rows, backwards):
        before = b.counts.get(tail._site.name, (0, 0))
        b.counts[tail._site.name] = before[0] + rows, before[1] + backwards

    def count_images(self, masks, images):
        b.counts["imputed"] = b.counts.get("imputed", 0) + len(masks)
        return imputed(self, masks, images)

    Tail.finish = lambda t, e, i, *r: add(t, len(i), 0) or finish(t, e, i, *r)
    Path._sample = lambda p, s, n, todo: (
        add(p._tail, 0, n * int(todo.sum())) or sample(p, s, n, todo)
    )
    Probe.imputed = count_images
    try:
        yield
    finally:
        Tail.finish, Path._sample, Probe.imputed = finish, sample, imputed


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


def measure(b, case, with_peer):
    with counted(b), peak_memory(b.device) as peak:
        first, result = timed(case.ours)
    later = timed(case.ours, 3 if first < 0.5 else 1)[0] if first < 8 else first
    cells = [
        f"{first:.3f}",
        f"{later:.3f}",
        f"{later / case.floor():.2f}",
        "",
        f"{peak[0]:.0f}",
        "",
    ]
    if with_peer and case.peer:
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                seconds, other = timed(case.peer, 2 if first < 0.2 else 1)
        except (AssertionError, ValueError, RuntimeError, AttributeError):
            cells[3] = "fails"
        else:
            cells[3] = f"{seconds * case.peer_scale / later:.1f}" + "*" * (case.peer_scale > 1)
            cells[5] = f"{case.error(result, other):.0e}" if case.error else ""
    return cells


def main():
    options = arguments(
        __doc__,
        SIX_MODELS,
        calls=list(CALLS),
        sizes=[224, 512],
        counts=[1, 200],
        layers=["early", "late"],
        peers=1,
        device="cuda" if torch.cuda.is_available() else "cpu",
    )
    warnings.simplefilter("ignore")
    print("| Model | px | N | Call | Layer | First s | Later s | x floor | Peer x | MB | Error |")
    for name, size, count in product(options.models, options.sizes, options.counts):
        b = Bench(options.data, name, size, count, options.device)
        for call, depth in product(options.calls, options.layers):
            if depth == options.layers[-1] or call not in ANY_LAYER:
                case = CALLS[call](b, b.cavs.layers[0 if depth == "early" else -1])
                cells = measure(b, case, options.peers)
                shown = "" if call in ANY_LAYER else depth
                print(
                    "|",
                    " | ".join(map(str, [name, size, count, call, shown, *cells])),
                    "|",
                    flush=True,
                )


if __name__ == "__main__":
    main()
