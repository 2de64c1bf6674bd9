"""The record of one forward pass on one image: which operation made which value from which."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

ATOMS = frozenset({int, float, bool, str, type(None)})


@dataclass(eq=False, repr=False, slots=True)
class Value:
    """A tensor that depends on the model's inputs."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    producer: Op | None = None
    channel_axis: int | None = None

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize


@dataclass(eq=False, repr=False, slots=True)
class Op:
    """A call without side effects. Its arguments hold `Value`s and constants."""

    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[Value]
    outputs: list[Value] = field(default_factory=list)

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        supply = iter(tensors)
        args, kwargs = substitute((self.args, self.kwargs), Value, lambda _: next(supply))
        result = self.function(*args, **kwargs)
        return [result] if isinstance(result, Tensor) else leaves(result, Tensor)

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)


class Call(NamedTuple):
    """One run of a module: its first tensor output, and how far the tape had come."""

    output: Value | None
    first_op: int
    end_op: int
    weights_used: int


@dataclass
class Tape:
    inputs: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    calls: dict[nn.Module, list[Call]] = field(default_factory=dict)
    has_all_calls: bool = False
    weights: list[Tensor] = field(default_factory=list)
    """The model's weights in the order of their first use."""
    output: Value | None = None
    known: dict[Value, Tensor] = field(default_factory=dict)
    """Values of the recorded image that spare running it again."""
    edges: dict[Value, GradientEdge] = field(default_factory=dict)
    """Where values enter the autograd graph of the recorded image, as far as it was kept."""
    obstacle: str | None = None
    """Why the operations alone do not reproduce the model, if they do not."""

    def ops_between(self, given: Iterable[Value], wanted: Iterable[Value]) -> list[Op]:
        """The operations that compute `wanted` from `given`, in order."""
        have = set(given)
        missing = set(wanted) - have
        needed = []
        for op in reversed(self.ops):
            if not missing.isdisjoint(op.outputs):
                needed.append(op)
                missing.update(value for value in op.inputs if value not in have)
        return needed[::-1]

    def ops_after(self, start: Value, end: Value) -> list[Op]:
        """The operations through which `start` affects `end`."""
        affected = {start}
        ops = []
        for op in self.ops_between([start], [end]):
            if not affected.isdisjoint(op.inputs):
                ops.append(op)
                affected.update(op.outputs)
        return ops


def leaves(tree: Any, kind: type) -> list[Any]:
    """Each instance of `kind` in nested arguments, in the order that `substitute` visits them."""
    found: list[Any] = []
    substitute(tree, kind, found.append)
    return found


def substitute(tree: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """A copy of nested arguments, with each instance of `kind` replaced."""
    if isinstance(tree, kind):
        return replace(tree)
    if isinstance(tree, tuple):
        return tuple(_substitute_each(tree, kind, replace))
    if isinstance(tree, dict):
        return dict(zip(tree, _substitute_each(tree.values(), kind, replace), strict=True))
    if isinstance(tree, slice):
        return slice(*_substitute_each((tree.start, tree.stop, tree.step), kind, replace))
    return _substitute_each(tree, kind, replace) if isinstance(tree, list) else tree


def _substitute_each(items: Iterable[Any], kind: type, replace: Callable[[Any], Any]) -> list[Any]:
    """This runs for each operation of a model, so the common cases take no further call."""
    done = []
    for item in items:
        exact = type(item)
        if exact is kind:
            done.append(replace(item))
        elif exact in ATOMS or (exact is tuple and ATOMS.issuperset(map(type, item))):
            done.append(item)
        else:
            done.append(substitute(item, kind, replace))
    return done
