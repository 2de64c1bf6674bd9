"""The model for the length of one call: run it, read layers, and resume from them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from captum_vtcav.model.batching import check_batch_size, in_chunks, rows_at_once
from captum_vtcav.model.fingerprint import fingerprint
from captum_vtcav.model.inputs import Inputs, TensorOrTuple, isolated
from captum_vtcav.model.layers import default_layers, locate, usable_sites
from captum_vtcav.model.layout import Layout
from captum_vtcav.model.outputs import Head
from captum_vtcav.model.prepared import Prepared
from captum_vtcav.model.recording import Graph, record
from captum_vtcav.model.replay import Replay
from captum_vtcav.model.rerun import Rerun
from captum_vtcav.model.tail import Tail
from captum_vtcav.model.tape import Tape, Value
from captum_vtcav.model.twin import Layer, Model, Twin

Layouts = Layout | Mapping[str, Layout] | None

Reading = Literal["images", "features", "tails", "everything"]
"""How much a pass provides: each adds to the one before, and the last adds the logits."""

_PROGRAMS_KEPT = 8


class Network:
    """Lives for one public call, so it never holds a stale view of the user's weights.

    Args:
        layers: Those to read. `None` takes the last `n_default` default layers.
        graph: How far back the first image will be differentiated, so that its recording serves.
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
        graph: Graph = None,
    ) -> None:
        check_batch_size(batch_size)
        self.twin = Twin(model)
        self.batch_size, self.graph = batch_size, graph
        problem = getattr(getattr(self.twin.call, "config", None), "problem_type", None)
        declared = problem == "multi_label_classification" or None  # by a Hugging Face model
        self.multi_label = declared if multi_label is None else multi_label
        self.prepared = Prepared()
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
            tape = self._record(example)
            program = Program(self, tape, example, allow_single_cell=bool(self._programs))
            if len(self._programs) == _PROGRAMS_KEPT:
                del self._programs[next(iter(self._programs))]
            self._programs[inputs.signature] = program
        return self._programs[inputs.signature]

    def _record(self, example: Inputs) -> Tape:
        twin = self.twin
        if self._names is None:
            tape = record(twin, example, None, self.graph)
            self._names = default_layers(twin, tape, self.layout(None))[-self._n_default :]
            calls = (tape.calls[twin.find(name)][0] for name in self._names)
            # A layer that only hands on its input needs a value of its own.
            if all(call.first_op < call.end_op for call in calls):
                return tape
        return record(twin, example, set(map(twin.find, self._names)), self.graph)

    def passes(self, inputs: Inputs, reading: Reading) -> Iterator[tuple[slice, Pass]]:
        """Run the images in chunks."""
        program = self.program(inputs)
        return self._passes(program, inputs, program.wanted(reading))

    def logits(self, inputs: Inputs) -> Tensor:
        program = self.program(inputs)
        passes = self._passes(program, inputs, [program.head.value])
        return torch.cat([result.logits for _, result in passes])

    def _passes(
        self, program: Program, inputs: Inputs, wanted: Sequence[Value]
    ) -> Iterator[tuple[slice, Pass]]:
        first = program.take_recorded(inputs, wanted)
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

    def __init__(
        self, network: Network, tape: Tape, example: Inputs, *, allow_single_cell: bool
    ) -> None:
        twin = network.twin
        self.tape = tape
        self._places = {key: place for place, key in enumerate(twin.weights)}
        self.device = example.images.device
        self.batch_size, self._multi_label = network.batch_size, network.multi_label
        self.sites = {
            name: locate(
                twin,
                tape,
                example,
                twin.find(name),
                network.layout(name),
                allow_single_cell=allow_single_cell,
            )
            for name in network.layers
        }
        self.engine = (
            Rerun(tape, twin, example) if tape.obstacle else Replay(tape, network.prepared)
        )
        self.rows_at_once = self.batch_size or rows_at_once(tape.ops, self.device, gradients=False)
        self._example: Inputs | None = example

    @cached_property
    def head(self) -> Head:
        return Head.of(self.tape, self._multi_label)

    def fingerprints(self) -> dict[str, Tensor]:
        """Of the weights that the model has used by the end of each layer."""
        counts = {name: site.call.weights_used for name, site in self.sites.items()}
        used = self.tape.weights[: max(counts.values())]
        # In the model's own order, since the order of use can depend on the image's size.
        places = torch.tensor([self._places[id(weight)] for weight in used], dtype=torch.long)
        rows = fingerprint(used)
        return {name: rows[places[:count].argsort()] for name, count in counts.items()}

    def wanted(self, reading: Reading) -> list[Value]:
        values = [site.value for site in self.sites.values() if reading != "images"]
        if reading in ("tails", "everything"):
            end = self.head.value
            values += [c for value in values for c in self.engine.context(value, end)]
            values += [end] * (reading == "everything")
        return list(dict.fromkeys(values))

    def run(self, inputs: Inputs, wanted: Sequence[Value]) -> Pass:
        given = {value: t[:, None] for value, t in zip(self.tape.inputs, inputs.rows, strict=True)}
        return self._pass(given, wanted, {})

    def take_recorded(self, inputs: Inputs, wanted: Sequence[Value]) -> Pass | None:
        """The pass that made the tape, once, if it was of the first of these images."""
        tape, example, self._example = self.tape, self._example, None
        if example is None:
            return None
        known, edges = tape.known | dict(zip(tape.inputs, example.rows, strict=True)), tape.edges
        tape.known, tape.edges = {v: t for v, t in known.items() if v is tape.output}, {}
        pairs = zip(example.rows, inputs[:1].rows, strict=True)
        if not all(torch.equal(recorded, row.to(recorded)) for recorded, row in pairs):
            return None
        for op in (site.value.producer for site in self.sites.values()):
            if op and op.name == "identity" and op.inputs[0] in known:
                known[op.outputs[0]] = known[op.inputs[0]]
        return self._pass({value: tensor[None] for value, tensor in known.items()}, wanted, edges)

    def _pass(
        self, given: dict[Value, Tensor], wanted: Sequence[Value], edges: dict[Value, GradientEdge]
    ) -> Pass:
        values = dict(zip(wanted, self.engine.run(given, wanted), strict=True))
        return Pass(self, {value: given[value] for value in self.tape.inputs} | values, edges)


class Pass:
    """What one forward pass left of a few images."""

    def __init__(
        self, program: Program, values: dict[Value, Tensor], edges: dict[Value, GradientEdge]
    ) -> None:
        self.program, self.values, self.edges = program, values, edges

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
    tape = record(network.twin, network.place(Inputs.of(inputs, additional_forward_args)[:1]), None)
    sites = usable_sites(network.twin, tape, layout or Layout())
    return {site.name: (site.grid.channels, *site.grid.shape) for site in sites}
