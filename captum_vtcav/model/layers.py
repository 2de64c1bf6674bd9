"""Which modules can be explained, and which to take when the user names none."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass

import torch
from torch import nn

from captum_vtcav.model import operations
from captum_vtcav.model.inputs import Inputs
from captum_vtcav.model.layout import Grid, Layout, NoGridError, infer_grid
from captum_vtcav.model.recording import record
from captum_vtcav.model.tape import Call, Tape, Value
from captum_vtcav.model.twin import Twin

_BLOCK_WEIGHTS = 5  # an inverted residual with squeeze and excitation has five
_DEFAULT_STRIDE_RANGE = 4  # default layers are at most this much finer than the last


@dataclass(frozen=True)
class Site:
    """A usable layer on a tape."""

    name: str
    value: Value
    grid: Grid
    call: Call


def locate(
    twin: Twin,
    tape: Tape,
    example: Inputs,
    module: nn.Module,
    hint: Layout,
    *,
    allow_single_cell: bool = False,
) -> Site:
    try:
        return _site(twin, tape, module, hint, allow_single_cell)
    except NoGridError as problem:
        order = list(twin.modules)
        position = order.index(twin.names[module])
        usable = [site.name for site in usable_sites(twin, record(twin, example, None))]
        nearby = sorted(usable, key=lambda name: abs(order.index(name) - position))[:5]
        raise ValueError(
            f"Layer {twin.names[module]!r} {problem}. "
            f"Usable layers nearby: {', '.join(sorted(nearby, key=order.index)) or 'none'}."
        ) from None


def _site(twin: Twin, tape: Tape, module: nn.Module, hint: Layout, allow_single_cell: bool) -> Site:
    calls = tape.calls.get(module, [])
    if isinstance(module, torch.jit.ScriptModule):
        raise NoGridError("is TorchScript, whose layers cannot be read; use the Python model")
    if len(calls) != 1:
        raise NoGridError(
            f"is called {len(calls)} times in one forward pass, so it has no single output"
            if calls
            else "is never called in a forward pass in eval mode"
        )
    call = calls[0]
    if call.output is None:
        raise NoGridError("returns no tensor that depends on the image")
    grid = infer_grid(call.output, tape.ops[: call.end_op], tape.inputs[0].shape[2:], hint)
    if math.prod(grid.shape) == 1 and not allow_single_cell:
        raise NoGridError(f"has output shape {call.output.shape}: a single position, not a grid")
    return Site(twin.names[module], call.output, grid, call)


def usable_sites(twin: Twin, tape: Tape, hint: Layout = Layout()) -> Iterator[Site]:  # noqa: B008
    """In the order in which they finish."""
    for module in tape.calls:
        if twin.names[module]:
            try:
                yield _site(twin, tape, module, hint, allow_single_cell=False)
            except NoGridError:
                continue


def default_layers(twin: Twin, tape: Tape, hint: Layout) -> list[str]:
    """The late blocks that everything passes through: one name for each stretch of weights."""
    sites = [site for site in usable_sites(twin, tape, hint) if not patches_unread(tape, site)]
    narrows = _narrows(tape)
    stretches: dict[int, list[Site]] = {}
    blocks = [site for site in sites if site.value in narrows and _is_block(twin, tape, site)]
    for site in sites:
        if site.value in narrows and not any(site.name.startswith(b.name + ".") for b in blocks):
            stretches.setdefault(narrows[site.value], []).append(site)
    chosen = [
        _representative(tape, stretch, is_last=weighted == max(stretches))
        for weighted, stretch in sorted(stretches.items())
        if weighted
    ]
    chosen = chosen or [site for site in sites if site.name.count(".") < 2] or sites
    if not chosen:
        raise ValueError(
            f"No layer of the model has a grid of positions for inputs of shape "
            f"{tape.inputs[0].shape[1:]}. If it has, name it and pass `layout`."
        )
    last = chosen[-1].grid.shape
    finest = math.prod(last) * (_DEFAULT_STRIDE_RANGE + 0.5) ** max(len(last), 2)
    return [site.name for site in chosen if math.prod(site.grid.shape) <= finest]


def patches_unread(tape: Tape, site: Site) -> bool:
    """Whether the rest of the model works token by token and then picks only non-patch tokens."""
    grid, count = site.grid, math.prod(site.grid.shape)
    if not grid.other_tokens or tape.output is None or site.value.shape[0] != 1:
        return False
    tokens = {site.value}
    is_patch = torch.zeros(site.value.shape, dtype=torch.bool)
    is_patch[:, grid.first_token : grid.first_token + count] = True
    for op in tape.ops_after(site.value, tape.output):
        if tokens.isdisjoint(op.inputs):
            continue
        if op.name in operations.TOKENWISE and op.outputs[0].shape == site.value.shape:
            tokens.update(op.outputs)
        elif op.name not in ("__getitem__", "select") or op(is_patch)[0].any():
            return False
    return True


def _narrows(tape: Tape) -> dict[Value, int]:
    """The values that alone carry the image onward, each with the count of weighted ops so far."""
    image, end = tape.inputs[0], tape.output or tape.ops[-1].outputs[0]
    ops = tape.ops_after(image, end)
    last_use = {value: index for index, op in enumerate(ops) for value in op.inputs}
    last_use[end] = len(ops)
    live, weighted, narrows = {image}, 0, {}
    for index, op in enumerate(ops):
        weighted += op.name in operations.MIXERS
        live = {value for value in live.union(op.outputs) if last_use.get(value, -1) > index}
        if len(live) == 1:
            narrows[next(iter(live))] = weighted
    return narrows


def _count(tape: Tape, site: Site, names: Container[str]) -> int:
    return sum(op.name in names for op in tape.ops[site.call.first_op : site.call.end_op])


def _is_block(twin: Twin, tape: Tape, site: Site) -> bool:
    """A small unit that the model repeats, whose insides are no layers in their own right."""
    kind = type(twin.modules[site.name])
    return (
        0 < _count(tape, site, operations.MIXERS) <= _BLOCK_WEIGHTS
        and _count(tape, site, {"add"}) <= 1
        and not kind.__module__.startswith("torch.nn")
        and sum(type(module) is kind for module in tape.calls) > 1
    )


def _representative(tape: Tape, stretch: list[Site], *, is_last: bool) -> Site:
    """The block that ends the stretch, or else its last activation before any pooling."""
    stretch = [site for site in stretch if site.grid.shape == stretch[0].grid.shape]
    if is_last or _count(tape, stretch[0], operations.MIXERS) < 2:
        ending = [site for site in stretch if _count(tape, site, operations.MIXERS) >= 2]
        final = stretch[-1] if is_last or not ending else ending[0]
        stretch = [site for site in stretch if site.value is final.value]
    blocks = (site for site in stretch if _count(tape, site, operations.MIXERS))
    return next(blocks, stretch[-1])
