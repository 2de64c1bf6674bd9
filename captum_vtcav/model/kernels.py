"""Quicker routines for some operations. Each gives the same values, in the same memory layout."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from captum_vtcav.model.operations import CONVOLUTIONS
from captum_vtcav.model.tape import Op

_WIDE_VECTORS = torch.backends.cpu.get_cpu_capability() == "AVX512"
# The convolution routine copies the weights first, which takes rows to repay and cache to hold.
_MIN_ROWS, _WEIGHT_BYTES = 32, range(2**16, 2**25)


def has_quick_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    # Older versions of torch do not tell.
    features: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return device.type == "cpu" and bool(features.get("avx512_bf16"))


def quickest(op: Op) -> Callable[..., Any]:
    if op.name == "linear":
        return _linear
    if op.name == "max_pool2d":
        return _max_pool2d
    return _dense_convolution if op.name in CONVOLUTIONS and _covers_input(op) else op.function


def is_sliding_convolution(op: Op) -> bool:
    return op.name in CONVOLUTIONS and op.function is not _dense_convolution


def _covers_input(op: Op) -> bool:
    """Whether the kernel fits its input just once, as in VGG's head."""
    if op.argument(1, "weight").shape[1:] != op.inputs[0].shape[1:]:
        return False
    unpadded = op.argument(4, "padding", 0) in (0, (0,), (0, 0), (0, 0, 0))
    return unpadded and op.inputs == [op.argument(0, "input")]


def _dense_convolution(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *_: Any, **__: Any
) -> Tensor:
    """A convolution routine would first copy what may be a huge matrix."""
    flat = functional.linear(input.flatten(1), weight.flatten(1), bias)
    return flat.view(*flat.shape, *[1] * (input.ndim - 2))


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As a 1 x 1 convolution: oneDNN uses AVX-512 on every CPU that has it, and MKL does not."""
    suits = _WIDE_VECTORS and input.is_cpu and input.dtype == torch.float32 and weight.ndim == 2
    if not suits or input.shape[:-1].numel() < _MIN_ROWS or weight.nbytes not in _WEIGHT_BYTES:
        return functional.linear(input, weight, bias)
    pixels = input.reshape(1, -1, 1, input.shape[-1]).permute(0, 3, 1, 2)
    mixed = functional.conv2d(pixels, weight[..., None, None], bias)
    return mixed.permute(0, 2, 3, 1).reshape(*input.shape[:-1], -1).contiguous()


def _max_pool2d(input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """A CPU only vectorises it over channels that are last in memory."""
    if not (input.is_cpu and input.ndim == 4 and input.is_contiguous()):
        return functional.max_pool2d(input, *args, **kwargs)
    last = input.contiguous(memory_format=torch.channels_last)
    if last.requires_grad:  # for one image, torch's norms misread a gradient in another layout
        last.register_hook(Tensor.contiguous)
    return functional.max_pool2d(last, *args, **kwargs).contiguous()
