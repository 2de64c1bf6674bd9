"""How many rows to run at once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import TypeVar

import torch

from captum_vtcav.model.operations import weight_bytes
from captum_vtcav.model.tape import Op

T = TypeVar("T")

# On a CPU, larger tensors fall out of the cache and come from the system as fresh pages.
_CPU_TENSOR_BYTES = 16 * 2**20
_CPU_WEIGHT_BYTES = 64 * 2**20  # but weights are read once per chunk, so many rows must share them
_CPU_GRAPH_BYTES = 768 * 2**20
_UNKNOWN_DEVICE_BYTES = 2**30
_CPU_ROWS, _GPU_ROWS = 64, 1024

before_chunk: ContextVar[Callable[[], None]] = ContextVar("before_chunk", default=lambda: None)
"""A thread cannot be interrupted, so it cancels its own work by raising from here."""


def check_batch_size(size: int | None) -> None:
    if size is not None and (not isinstance(size, int) or size < 1):
        raise ValueError(f"A batch size is a positive integer or None, not {size!r}.")


def rows_at_once(ops: Sequence[Op], device: torch.device, *, gradients: bool) -> int:
    sizes = [value.nbytes for op in ops for value in op.outputs] or [1]
    per_row = sum(sizes) if gradients else 8 * max(sizes)
    if device.type != "cpu":
        return max(1, min(_GPU_ROWS, memory_budget(device) // per_row))
    quickest = max(_CPU_TENSOR_BYTES // max(sizes), weight_bytes(ops) // _CPU_WEIGHT_BYTES)
    return max(1, min(_CPU_ROWS, quickest, _CPU_GRAPH_BYTES // per_row))


def memory_budget(device: torch.device) -> int:
    """How many bytes of an accelerator one stage of a call may fill."""
    if device.type != "cuda":
        return _UNKNOWN_DEVICE_BYTES
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return (torch.cuda.mem_get_info(device)[0] + cached) // 4


def in_chunks(
    total: int, size: int, work: Callable[[slice], T], start: int = 0
) -> Iterator[tuple[slice, T]]:
    """Do `work` on slices of at most `size` rows, halving that if the device runs out of memory."""
    while start < total:
        before_chunk.get()()
        chunks_left = -((start - total) // size)
        rows = slice(start, start - (start - total) // chunks_left)  # equal chunks, no runt
        try:
            result = work(rows)
        except torch.OutOfMemoryError:
            if rows.stop - rows.start == 1:
                raise
            size = (rows.stop - rows.start) // 2
            continue
        yield rows, result
        start = rows.stop
