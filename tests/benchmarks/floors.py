"""What the model passes that a call cannot avoid cost when plain torch makes them."""

import contextlib
import copy
from collections import Counter
from functools import cache, cached_property
from itertools import cycle, islice
from unittest.mock import patch

import torch
from torchvision import transforms

import captum_vtcav as vt
from captum_vtcav.concepts.integration import Path
from captum_vtcav.model import operations
from captum_vtcav.model.inputs import Inputs
from captum_vtcav.model.network import Network
from captum_vtcav.model.tail import Tail
from captum_vtcav.road.probe import Probe
from tests.benchmarks.common import concept_folders, load, pretrained, timed

TARGET = 340
_QUICK = 0.15  # seconds: a longer pass gains nothing from a batch


class Logits(torch.nn.Module):
    """The peers need a bare tensor, and Hugging Face's ViT needs telling about other sizes."""

    def __init__(self, model, **options):
        super().__init__()
        self.model, self.options = model, options

    def forward(self, x):
        output = self.model(x, **self.options)
        return getattr(output, "logits", output)


class Bench:
    """One model at one image size."""

    def __init__(self, data, name, size, device):
        model, transform = pretrained(name)
        self.name, self.data, self.device = name, data, device
        self.model = Logits(model, **{"interpolate_pos_encoding": True} if name == "vit" else {})
        self.model.to(device).eval()
        steps = [transforms.Resize(size), transforms.CenterCrop(size), *transform.transforms[2:]]
        self.transform = transforms.Compose(steps)
        self.negatives = sorted((data / "random").iterdir())
        self.counts = Counter()
        self.share = cache(self._share)
        self.take(1)
        self._map = vt.ClassActivationMap(self.model).attribute(self.x, TARGET)
        self.pass_seconds = min(self.forward(1), self.forward(1))

    def take(self, count):
        """Zebras first, since attributions to their class are the ones that need integrating."""
        photos = sorted(self.data.glob("classes/*/*"), key=lambda f: (f.parent.name != "zebra", f))
        self.files = list(islice(cycle(photos), count))
        self.x = load(self.files, self.transform).to(self.device)

    @cached_property
    def cavs(self):
        concepts = {k: sorted(v.iterdir())[:4] for k, v in concept_folders(self.data).items()}
        negatives = self.negatives[:6]
        return vt.fit_cavs(self.model, None, concepts, negatives, self.transform, progress=False)

    @cached_property
    def frozen(self):
        return copy.deepcopy(self.model).requires_grad_(False)

    @cached_property
    def spare(self):
        """For a peer that leaves gradients and hooks on its model."""
        return copy.deepcopy(self.model)

    @property
    def maps(self):
        """The first image's Grad-CAM, for each image."""
        return self._map.expand(len(self.x), -1, -1, -1)

    def _share(self, layer):
        """Of the model's multiply-adds, those after the layer."""
        program = Network(self.model, [layer]).program(Inputs.of(self.x[:1]))
        after = program.tape.ops_after(program.sites[layer].value, program.head.value)
        return operations.macs(after) / operations.macs(program.tape.ops)

    def forward(self, rows, files=False):
        """Seconds for one of so many plain passes, at the better of two batch sizes."""

        def run(size):
            x = load(self.files[:1] * size, self.transform) if files else self.x[[0] * size]
            with torch.no_grad():
                self.model(x.to(self.device))

        return self._per_row(run, rows)

    def both_ways(self, rows):
        """The same with a backward pass to the image, and none to the weights."""

        def run(size):
            x = self.x[[0] * size].requires_grad_()
            torch.autograd.grad(self.frozen(x)[:, TARGET].sum(), x)

        return self._per_row(run, rows)

    def _per_row(self, run, rows):
        times, size = [timed(lambda: run(1))[0]], 4 if self.device == "cpu" else 64
        if times[0] < _QUICK:
            times.append(timed(lambda: run(1))[0])
        if times[0] < _QUICK and rows >= size:
            times.append(timed(lambda: run(size), 1 + (rows > 16))[0] / size)
        return min(times)

    def passes(self, forward=0, backward=0, files=0):
        """Seconds for whole passes or fractions of them. `files` are also read and transformed."""
        rows = max(forward, backward, files, 1)
        seconds = self.forward(rows, files=True) * files if files else 0
        seconds += self.both_ways(rows) * backward if backward else 0
        return seconds + (self.forward(rows) * (forward - backward) if forward != backward else 0)

    def with_tails(self, forward=0, backward=0, files=0):
        """Those passes, and as many through each tail as `counted` saw."""
        for (layer, direction), rows in self.counts.items():
            forward += rows * self.share(layer) if direction == "forward" else 0
            backward += rows * self.share(layer) if direction == "backward" else 0
        return self.passes(forward + self.counts[None, "imputed"], backward, files)

    @contextlib.contextmanager
    def counted(self):
        """Count the imputed images, and the rows that a method's own rule sends through tails."""
        finish, sample, imputed = Tail.finish, Path._sample, Probe.imputed
        self.counts = counts = Counter()

        def count_forward(tail, entered, images, *args, **kwargs):
            counts[tail._site.name, "forward"] += len(images)
            return finish(tail, entered, images, *args, **kwargs)

        def count_backward(path, panels, points, pending):
            counts[path._tail._site.name, "backward"] += points * int(pending.sum())
            return sample(path, panels, points, pending)

        def count_imputed(probe, masks, images):
            counts[None, "imputed"] += len(masks)
            return imputed(probe, masks, images)

        with (
            patch.object(Tail, "finish", count_forward),
            patch.object(Path, "_sample", count_backward),
            patch.object(Probe, "imputed", count_imputed),
        ):
            yield
