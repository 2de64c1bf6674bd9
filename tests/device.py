"""A second device that computes on the CPU but, like a GPU, refuses to mix with it.

Importing this registers the device with torch for good, so only a process of its own may do so.
"""

import sys
from collections import Counter
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("remote")
DEVICE = torch.device("remote", 0)
aten = torch.ops.aten

waits = Counter()
"""By line of the package: how often a GPU's queue would have had to drain."""

_HOST_INDICES = aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_
_READS = aten._local_scalar_dense, aten.nonzero, aten.equal, aten._unique2, aten._linalg_eigh


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner):
        layout = inner.shape, inner.stride(), inner.storage_offset()
        made = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=inner.dtype, device=DEVICE)
        made.inner = inner
        return made

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"Remote({self.inner})"

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, *args, **(kwargs or {}))


def _run(func, *args, **kwargs):
    packet, given = func.overloadpacket, tree_leaves((args, kwargs))
    local = [t for t in given if type(t) is torch.Tensor and t.ndim]
    if packet in _HOST_INDICES and isinstance(args[0], Remote):
        local = [t for t in local if not any(t is index for index in args[1])]
    if local and packet not in (aten.copy_, aten._copy_from):
        raise RuntimeError(f"{func} found tensors on two devices.")
    leaves_device = torch.device(kwargs.get("device") or DEVICE).type == "cpu"
    masks = packet is aten.index and any(
        isinstance(index, Remote) and index.dtype == torch.bool for index in args[1]
    )
    if leaves_device or masks or packet in _READS or any(t.is_cpu for t in local):
        _note_wait()
    if "device" in kwargs:
        kwargs["device"] = "cpu"
    owners = {id(t.inner): t for t in given if isinstance(t, Remote)}
    args, kwargs = tree_map(lambda t: t.inner if isinstance(t, Remote) else t, (args, kwargs))
    result = func(*args, **kwargs)
    if leaves_device:
        return result
    if func._schema.is_mutable:
        return tree_map(lambda t: owners.get(id(t), t), result)
    return tree_map(lambda t: Remote(t) if isinstance(t, torch.Tensor) else t, result)


def _note_wait():
    frame = sys._getframe()
    while frame and not frame.f_globals["__name__"].startswith("captum_vtcav"):
        frame = frame.f_back
    if frame:
        waits[f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"] += 1


_library = torch.library.Library("aten", "IMPL", "PrivateUse1")
for _factory in aten.empty.memory_format, aten.empty_strided.default, aten.arange.start_out:
    _library.impl(_factory, lambda *args, f=_factory, **kwargs: _run(f, *args, **kwargs))


def _copy_from(source, target, non_blocking=False):
    return _run(aten.copy_.default, target, source)


_library.impl("_copy_from", _copy_from)
