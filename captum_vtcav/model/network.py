"""The model for the length of one call: run it, read layers, and resume from them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from captum_vtcav.model import operations
from captum_vtcav.model.batching import check_batch_size, in_chunks, rows_at_once
from captum_vtcav.model.fingerprint import fingerprint
from captum_vtcav.model.gradients import gradients
from captum_vtcav.model.inputs import Inputs, TensorOrTuple, isolated
from captum_vtcav.model.layers import Site, default_layers, locate, patches_unread, usable_sites
from captum_vtcav.model.layout import Layout
from captum_vtcav.model.outputs import Head
from captum_vtcav.model.recording import record
from captum_vtcav.model.replay import Kernels, Relu, Replay
from captum_vtcav.model.rerun import Rerun
from captum_vtcav.model.tape import Value
from captum_vtcav.model.twin import Layer, Model, Twin

Layouts = Layout | Mapping[str, Layout] | None

_PROGRAMS_KEPT = 8


class Network:
    """Lives for one public call, so it never holds a stale view of the user's weights.

    Args:
        layers: Those to read. `None` takes the last `n_default` default layers.
    """

    def __init__(
        self,
        model: Model,
        layers: Sequence[Layer] | None = (),
        layout: Layouts = None,
        batch_size: int | None = None,
        *,
        n_default: int = 7,
        multi_label: bool | None = None,
    ) -> None:
        check_batch_size(batch_size)
        self.twin = Twin(model)
        self.batch_size = batch_size
        problem = getattr(getattr(self.twin.call, "config", None), "problem_type", None)
        declared = problem == "multi_label_classification" or None  # by a Hugging Face model
        self.multi_label = declared if multi_label is None else multi_label
        self.kernels: Kernels = {}
        self._layout = layout
        self._n_default = n_default
        self._programs: dict[Any, Program] = {}
        self._names = None if layers is None else [self._name(layer) for layer in layers]
        if self._names and len(set(self._names)) < len(self._names):
            raise ValueError(f"A layer is given twice: {self._names}.")

    def _name(self, layer: Layer) -> str:
        module = self.twin.find(layer)
        return layer if isinstance(layer, str) else self.twin.names[module]

    @property
    def layers(self) -> list[str]:
        if self._names is None:
            raise RuntimeError("Default layers are only known once the model has seen an image.")
        return self._names

    def layout(self, layer: str | None) -> Layout:
        if isinstance(self._layout, Mapping):
            return self._layout.get(layer or "", Layout())
        return self._layout or Layout()

    def place(self, inputs: Inputs) -> Inputs:
        return inputs.to(self.twin.device, self.twin.dtype)

    def program(self, inputs: Inputs) -> Program:
        """The model as recorded for images of this size."""
        if inputs.signature not in self._programs:
            example = self.place(inputs[:1])
            if self._names is None:
                tape = record(self.twin, example, ())
                self._names = default_layers(self.twin, tape, self.layout(None))[-self._n_default :]
            program = Program(self, example, allow_single_cell=bool(self._programs))
            if len(self._programs) == _PROGRAMS_KEPT:
                del self._programs[next(iter(self._programs))]
            self._programs[inputs.signature] = program
        return self._programs[inputs.signature]

    def passes(self, inputs: Inputs, *, resumable: bool) -> Iterator[tuple[slice, Pass]]:
        """Run the images in chunks. A resumable pass has logits and tails besides features."""
        program = self.program(inputs)
        return self._passes(program, inputs, program.wanted(resumable))

    def logits(self, inputs: Inputs) -> Tensor:
        program = self.program(inputs)
        passes = self._passes(program, inputs, [program.head.value])
        return torch.cat([result.logits for _, result in passes])

    def _passes(
        self, program: Program, inputs: Inputs, wanted: Sequence[Value]
    ) -> Iterator[tuple[slice, Pass]]:
        first = program.take_recorded(self.place(inputs[:1]), wanted)
        if first is not None:
            yield slice(0, 1), first
        yield from in_chunks(
            len(inputs),
            program.rows_at_once,
            lambda rows: program.run(self.place(inputs[rows]), wanted),
            start=int(first is not None),
        )


class Program:
    """A tape with the means to run it."""

    def __init__(self, network: Network, example: Inputs, *, allow_single_cell: bool) -> None:
        twin = network.twin
        modules = {name: twin.find(name) for name in network.layers}
        self.tape = tape = record(twin, example, set(modules.values()))
        self.device = example.images.device
        self.batch_size, self._multi_label = network.batch_size, network.multi_label
        self.sites = {
            name: locate(
                twin, tape, module, network.layout(name), allow_single_cell=allow_single_cell
            )
            for name, module in modules.items()
        }
        self.engine = Rerun(tape, twin, example) if tape.obstacle else Replay(tape, network.kernels)
        self.rows_at_once = self.batch_size or rows_at_once(tape.ops, self.device, gradients=False)
        self._example: Inputs | None = example

    @cached_property
    def head(self) -> Head:
        return Head.of(self.tape, self._multi_label)

    def fingerprints(self) -> dict[str, Tensor]:
        """Of the weights that the model has used by the end of each layer."""
        counts = {name: site.call.weights_used for name, site in self.sites.items()}
        rows = fingerprint(self.tape.weights[: max(counts.values())])
        return {name: rows[:count] for name, count in counts.items()}

    def wanted(self, resumable: bool) -> list[Value]:
        values = [site.value for site in self.sites.values()]
        if resumable:
            end = self.head.value
            values += [end, *(c for value in values for c in self.engine.context(value, end))]
        return list(dict.fromkeys(values))

    def run(self, inputs: Inputs, wanted: Sequence[Value]) -> Pass:
        given = {value: t[:, None] for value, t in zip(self.tape.inputs, inputs.rows, strict=True)}
        return Pass(self, dict(zip(wanted, self.engine.run(given, wanted), strict=True)))

    def take_recorded(self, image: Inputs, wanted: Sequence[Value]) -> Pass | None:
        """The pass that made the tape, once, if it was of this image."""
        example, self._example = self._example, None
        if example is None or not all(map(torch.equal, example.rows, image.rows)):
            return None
        known = dict(zip(self.tape.inputs, example.rows, strict=True))
        known = self.tape.known | known
        for site in self.sites.values():
            if site.value.producer and site.value.producer.inputs[0] in known:
                known[site.value] = known[site.value.producer.inputs[0]]
        self.tape.known = {v: t for v, t in known.items() if v is self.tape.output}
        given = {value: tensor[None] for value, tensor in known.items()}
        return Pass(self, dict(zip(wanted, self.engine.run(given, wanted), strict=True)))


class Pass:
    """What one forward pass left of a few images."""

    def __init__(self, program: Program, values: dict[Value, Tensor]) -> None:
        self.program = program
        self.values = values

    @cached_property
    def logits(self) -> Tensor:
        """(N, classes), in float32 or better."""
        head = self.program.head
        logits = head.scores(self.values[head.value])
        if not logits.isfinite().all():
            raise ValueError(f"The model's logits contain NaN or infinity ({head.value.dtype}).")
        return logits

    def features(self, layer: str) -> Tensor:
        """(N, C, *grid), in the model's dtype."""
        site = self.program.sites[layer]
        return site.grid.features(self.values[site.value])

    def tail(self, layer: str) -> Tail:
        return Tail(self, self.program.sites[layer])


class Tail:
    """The rest of the model as a function of one layer's features.

    It is split in two: `enter` is affine, so along a straight path it only has to run at the two
    ends, and `finish` is whatever remains. Every call says which image of the pass each row is.
    """

    def __init__(self, source: Pass, site: Site) -> None:
        program, tape = source.program, source.program.tape
        self.head = program.head
        ops = tape.ops_after(site.value, self.head.value)
        if not ops and not tape.obstacle:
            raise ValueError(f"Layer {site.name!r} does not affect the model's output.")
        if patches_unread(tape, site):
            raise ValueError(
                f"No gradient reaches the patches of layer {site.name!r}: from there on the model "
                "reads only its class token. Choose an earlier layer."
            )
        self.features = site.grid.features(source.values[site.value])
        self._site, self._values, self._engine = site, source.values, program.engine
        self._context = program.engine.context(site.value, self.head.value)
        self._reach = program.engine.affine_reach(site.value, self.head.value)
        self.is_affine = self._reach == [self.head.value]
        self.has_side_inputs = bool(self._context or site.grid.other_tokens)
        self.macs, self.model_macs = operations.macs(ops), operations.macs(tape.ops)
        self.rows_at_once = program.batch_size or rows_at_once(ops, program.device, gradients=True)

    def __call__(self, features: Tensor, images: Tensor) -> Tensor:
        return self.finish(self.enter(features, images), images)

    def gradient(self, classes: Tensor) -> Tensor:
        """Of each image's logit for its class, at its features."""
        features = self.features.detach().requires_grad_()
        with torch.enable_grad():
            logits = self(features, torch.arange(len(features)))
            chosen = logits.gather(1, classes[:, None].to(logits.device))
        return gradients([chosen], [features])[0]

    def enter(self, features: Tensor, images: Tensor) -> list[Tensor]:
        value, grid = self._site.value, self._site.grid
        original = self._values[value][images] if grid.other_tokens else None
        output = grid.output(features.to(value.dtype), value.shape, original)
        return self._engine.run(self._side(images) | {value: output}, self._reach)

    def finish(self, entered: Sequence[Tensor], images: Tensor, relu: Relu | None = None) -> Tensor:
        reached = {v: tensor.to(v.dtype) for v, tensor in zip(self._reach, entered, strict=True)}
        (logits,) = self._engine.run(self._side(images) | reached, [self.head.value], relu)
        return self.head.scores(logits)

    def _side(self, images: Tensor) -> dict[Value, Tensor]:
        return {value: self._values[value][images] for value in self._context}


@isolated
def list_layers(
    model: Model,
    inputs: TensorOrTuple,
    additional_forward_args: Any = None,
    *,
    layout: Layout | None = None,
) -> dict[str, tuple[int, ...]]:
    """The layers that can be explained, in running order, each with its shape (C, *grid).

    Example:
        >>> list_layers(resnet18, torch.zeros(1, 3, 224, 224))["layer4.1"]
        (512, 7, 7)
    """
    network = Network(model)
    tape = network.program(Inputs.of(inputs, additional_forward_args)).tape
    sites = usable_sites(network.twin, tape, layout or Layout())
    return {site.name: (site.grid.channels, *site.grid.shape) for site in sites}
