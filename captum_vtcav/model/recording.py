"""Record the torch calls of an ordinary forward pass.

Nothing is traced symbolically, so any model can be recorded. Whatever the record cannot stand in
for, such as a branch on a tensor's value, is noted as the tape's `obstacle`.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from captum_vtcav.model import kernels, operations
from captum_vtcav.model.inputs import Inputs
from captum_vtcav.model.outputs import main_tensor, with_main_tensor
from captum_vtcav.model.tape import Call, Op, Tape, Value, leaves, substitute
from captum_vtcav.model.twin import Twin

Graph = Literal["layers", "image"] | None
"""From where on the recording keeps its autograd graph."""

_RECENT_BYTES = 128 * 2**20


def record(
    twin: Twin, example: Inputs, layers: Collection[nn.Module] | None, graph: Graph = None
) -> Tape:
    """Run one image. The output of each of `layers` becomes a value of its own.

    `None` stands for layers that are yet to be chosen, so the last outputs of any module are kept.
    Only then, or with the whole graph, are the calls of other modules noted.
    """
    recorder = _Recorder(twin, layers, graph)
    tape = recorder.tape
    # Autograd is on so that a tensor made out of our sight gives itself away by its grad_fn.
    with torch.enable_grad(), saved_tensors_hooks(recorder.saving.pack, _Saving.unpack):
        tensors = [t.detach().requires_grad_(t.is_floating_point()).clone() for t in example.rows]
        tape.inputs = [recorder.track(tensor) for tensor in tensors]
        tape.has_all_calls = layers is None or graph == "image"
        observed = layers if layers is not None and not tape.has_all_calls else twin.names
        try:
            with twin.observed(observed, recorder.run_module), recorder:
                output = main_tensor(twin.call(*example.arguments(tensors)))
        except Exception as error:
            error.add_note(
                f"The model was given the first row of inputs, of shape {tape.inputs[0].shape}. "
                "Inputs have a batch axis, then channels, then positions."
            )
            raise
        recorder.finish(output)
    return tape


def identity(tensor: Tensor) -> Tensor:
    return tensor


class _Saving:
    """What autograd keeps for a backward pass: nothing, until that is switched on."""

    def __init__(self, *, on: bool) -> None:
        self.on = on

    def pack(self, tensor: Tensor) -> tuple[Tensor, int] | None:
        return (tensor.detach(), tensor._version) if self.on else None

    @staticmethod
    def unpack(saved: tuple[Tensor, int] | None) -> Tensor:
        if saved is None or saved[0]._version != saved[1]:
            raise RuntimeError("A tensor that the gradient needs was dropped or changed in place.")
        return saved[0]


class _Recorder(TorchFunctionMode):
    def __init__(self, twin: Twin, layers: Collection[nn.Module] | None, graph: Graph) -> None:
        self.tape = Tape()
        self._layers, self._graph = layers, graph
        self._weights, self._unused_weights = twin.weights, dict(twin.weights)
        self._recent: deque[Value] = deque()
        self._recent_bytes = 0
        self.saving = _Saving(on=graph == "image")
        self._alters_gradients = False
        self._tracked: dict[int, tuple[weakref.ref[Tensor], Value, int]] = {}
        self._constants: list[tuple[Tensor, int]] = []
        self._kept: dict[Value, tuple[Tensor, int]] = {}
        self._paused = False

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if self._paused:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(getattr(func, "__self__", None), "__name__", name)
        if name in operations.DROPOUTS and args:
            return args[0]
        if name in operations.METADATA and not (name == "type" and (args[1:] or kwargs)):
            self._alters_gradients |= name in ("register_hook", "grad_fn")  # how hooks are set
            return func(*args, **kwargs)
        if name == "batch_norm" and kwargs.get("training") and args[1] is not None:
            raise ValueError(
                "A batch norm of the model is in training mode and out of reach. "
                "Pass the module itself as the model, or call its eval()."
            )
        tensors: list[Tensor] = []
        values: list[Value] = []
        constants: list[Tensor] = []

        def hold(tensor: Tensor) -> Tensor | Value:
            if id(tensor) in self._weights:
                self._use_weight(tensor)
            elif (value := self._value(tensor)) is None:
                constants.append(tensor)
            else:
                tensors.append(tensor)
                values.append(value)
                return value
            return tensor

        op = Op(name, func, substitute(tuple(args), Tensor, hold), {}, values)
        if kwargs:
            op.kwargs = substitute(kwargs, Tensor, hold)
        if name in operations.FACTORIES or not values:
            if name.startswith(("rand", "bernoulli", "normal_", "uniform_")):
                raise ValueError(f"The model draws random numbers ({name}) even in eval mode.")
            with torch.no_grad() if values or constants else nullcontext():
                return func(*args, **kwargs)
        in_place = kwargs.get("inplace") or (name.endswith("_") and not name.endswith("__"))
        changed = (args[0] if args else kwargs.get("input")) if in_place else None
        if constants or (in_place and changed is not tensors[0]):
            held = partial(self._constant, changed=changed)
            op.args, op.kwargs = substitute((op.args, op.kwargs), Tensor, held)
        if changed is tensors[0] and tensors[0]._is_view():  # autograd rewrites its history
            self.tape.edges.pop(values[0], None)
        return self._record(op, args, kwargs, tensors, in_place=bool(in_place))

    def _record(
        self,
        op: Op,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        tensors: list[Tensor],
        *,
        in_place: bool,
    ) -> Any:
        name = op.name
        if not torch.is_grad_enabled():
            self._obstruct(f"{name} runs in a custom autograd function or under no_grad")
        op.function = kernels.quickest(op)
        result = op.function(*args, **kwargs)
        outputs = [result] if isinstance(result, Tensor) else leaves(result, Tensor)
        if (
            not in_place
            and "out" not in kwargs
            and id(result) in map(id, (*args, *kwargs.values()))
        ):
            return result  # a cast or copy that had nothing to do
        if not outputs or name == "as_strided" or "out" in kwargs:
            self._obstruct(f"{name} is applied to a tensor that depends on the image")
        self._purify(op, outputs)
        self._append(op, outputs)
        if self.tape.obstacle is None and not operations.surely_vectorises(op):
            self._try_batched(op, tensors)
        return result

    def _purify(self, op: Op, outputs: list[Tensor]) -> None:
        """Restate a call so that it changes no argument and assumes no memory layout."""
        if "inplace" in op.kwargs:
            op.kwargs["inplace"] = False
        elif op.name.endswith("_") and not op.name.endswith("__"):
            if op.name[:-1] in ("copy", "fill", "zero") or not hasattr(Tensor, op.name[:-1]):
                self._obstruct(f"{op.name} changes a tensor in place")
            else:
                op.name, op.function = op.name[:-1], getattr(Tensor, op.name[:-1])
        elif op.name in operations.COPIES:
            op.name, op.function, op.args, op.kwargs = "identity", identity, (op.inputs[0],), {}
        elif op.name in ("view", "view_as") and outputs[0].dtype == op.inputs[0].dtype:
            op.name, op.function = "reshape", torch.reshape
            op.args, op.kwargs = (op.args[0], tuple(outputs[0].shape)), {}
            op.inputs = leaves(op.args, Value)

    def _try_batched(self, op: Op, tensors: list[Tensor]) -> None:
        try:
            with torch.no_grad():
                torch.vmap(op)(*(tensor[None] for tensor in tensors))
        except (RuntimeError, TypeError, ValueError):
            self._obstruct(f"{op.name} cannot be applied to many images at once")

    def _append(self, op: Op, outputs: list[Tensor]) -> None:
        op.outputs = [self.track(tensor, op) for tensor in outputs]
        self.tape.ops.append(op)

    def track(self, tensor: Tensor, producer: Op | None = None) -> Value:
        value = Value(tuple(tensor.shape), tensor.dtype, producer)
        self._tracked[id(tensor)] = weakref.ref(tensor), value, tensor._version
        if self.saving.on and (node := tensor.grad_fn) is not None:
            self.tape.edges[value] = GradientEdge(node, tensor.output_nr)
        return value

    def _value(self, tensor: Tensor) -> Value | None:
        reference, value, version = self._tracked.get(id(tensor), (None, None, 0))
        if reference is not None and reference() is tensor:
            if version != tensor._version:
                self._obstruct("a tensor is changed in place through a view")
            return value
        if tensor.grad_fn is None:
            return None
        self._obstruct("part of the model runs outside Python")
        made = (op.outputs for op in reversed(self.tape.ops) if op.outputs)
        self._append(Op("unseen", identity, (), {}, next(made, self.tape.inputs)[:1]), [tensor])
        return self.tape.ops[-1].outputs[0]

    def _use_weight(self, weight: Tensor) -> None:
        if self._unused_weights.pop(id(weight), None) is not None:
            self.tape.weights.append(weight)
            self._constants.append((weight, weight._version))

    def _constant(self, tensor: Tensor, changed: Tensor | None) -> Tensor:
        if tensor is changed or tensor.is_inference():
            return tensor.detach().clone()
        self._constants.append((tensor, tensor._version))
        return tensor.detach() if tensor.requires_grad else tensor

    def _obstruct(self, reason: str) -> None:
        self.tape.obstacle = self.tape.obstacle or reason

    def run_module(
        self, module: nn.Module, run: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        first_op = len(self.tape.ops)
        output = run(*args, **kwargs)
        self._paused = True
        try:
            tensor = main_tensor(output)
            value = None if tensor is None else self._value(tensor)
            if tensor is not None and value and self._layers is None:
                self._keep_for_a_while(value, tensor)
            elif tensor is not None and value and module in (self._layers or ()):
                self.saving.on = self._graph is not None
                # An identity layer returns its input, which other branches may use as well.
                own = tensor.clone()
                self._keep_live_values()
                self._append(Op("identity", identity, (value,), {}, [value]), [own])
                value, output = self._value(own), with_main_tensor(output, own)
            call = Call(value, first_op, len(self.tape.ops), len(self.tape.weights))
            self.tape.calls.setdefault(module, []).append(call)
            return output
        finally:
            self._paused = False

    def _keep_for_a_while(self, value: Value, tensor: Tensor) -> None:
        if value not in self._kept:
            self._kept[value] = tensor, tensor._version
            self._recent.append(value)
            self._recent_bytes += value.nbytes
        while self._recent_bytes > _RECENT_BYTES:
            self._recent_bytes -= self._kept.pop(self._recent.popleft())[0].nbytes

    def _keep_live_values(self) -> None:
        """What the rest of the model needs can only be among the tensors that are alive now."""
        for reference, value, version in self._tracked.values():
            if (tensor := reference()) is not None:
                self._kept[value] = tensor, version

    def finish(self, output: Tensor | None) -> None:
        self.tape.output = None if output is None else self._value(output)
        self._keep_live_values()
        if any(tensor._version != version for tensor, version in self._constants):
            self._obstruct("a constant is changed in place after its use")
        if self.tape.obstacle or self._alters_gradients:
            self.tape.edges.clear()
        self.tape.inputs[0].channel_axis = 1
        for op in self.tape.ops:
            for value in op.outputs:
                value.channel_axis = operations.channel_axis(op, value)
        self.tape.known = {
            value: tensor.detach()
            for value, (tensor, version) in self._kept.items()
            if tensor._version == version
        }
