"""What is known about torch operations. An operation that is not listed still runs, only slower."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable

from torch import Tensor

from captum_vtcav.model.tape import Op, Value, leaves


def _names(text: str) -> frozenset[str]:
    """Split at white space; `#` stands for 1, 2 and 3."""
    return frozenset(name.replace("#", rank) for name in text.split() for rank in "123")


CONVOLUTIONS = _names("conv#d")
MIXERS = CONVOLUTIONS | _names("conv_transpose#d linear multi_head_attention_forward")
METADATA = _names(
    """shape size dim ndim ndimension numel nelement dtype device layout type __len__ __hash__
    requires_grad grad_fn is_leaf is_cuda is_cpu is_mps is_meta is_nested is_sparse is_quantized
    is_contiguous is_floating_point is_complex element_size get_device register_hook retain_grad"""
)
FACTORIES = _names(
    "new_zeros new_ones new_full new_empty new_tensor zeros_like ones_like full_like empty_like"
)
DROPOUTS = _names("dropout dropout#d alpha_dropout feature_alpha_dropout")
COPIES = _names("identity contiguous clone")
RESHAPES = COPIES | _names("reshape flatten unflatten squeeze unsqueeze")
CASTS = _names("to float double half bfloat16 type type_as")
SQUASHES = _names("softmax log_softmax sigmoid log_sigmoid")
FUSED_ATTENTION = _names("scaled_dot_product_attention multi_head_attention_forward")
TOKENWISE = COPIES | CASTS | _names("layer_norm rms_norm linear add mul")

_WEIGHTED = CONVOLUTIONS | {"linear"}
_AVERAGES = _names("avg_pool#d adaptive_avg_pool#d interpolate")
_SPATIAL = CONVOLUTIONS | _AVERAGES | _names("conv_transpose#d max_pool#d adaptive_max_pool#d")
_CHANNELS_FIRST = _SPATIAL | _names("batch_norm group_norm instance_norm")
_ACTIVATIONS = _names(
    "relu relu6 leaky_relu elu gelu silu mish hardtanh hardswish hardsigmoid sigmoid tanh"
)
_BROADCASTING = _names("add sub mul div scaled_dot_product_attention")
_LINEAR_IN_FIRST = (
    CONVOLUTIONS
    | RESHAPES
    | _AVERAGES
    | CASTS
    | _names(
        """conv_transpose#d linear mean sum neg permute transpose movedim t T mT expand repeat pad
        roll flip __getitem__ narrow select chunk split unbind"""
    )
)
_PER_IMAGE = _ACTIVATIONS | COPIES | {"group_norm"}
_REORDERINGS = _names("movedim moveaxis swapaxes swapdims einsum t T mT")
_SUMS = _names("add sub __rsub__ cat concat stack")
_PRODUCTS = _names("mul matmul bmm mm")
_VECTORISABLE = _LINEAR_IN_FIRST | _ACTIVATIONS | _SUMS | _PRODUCTS | _BROADCASTING | SQUASHES


def uses_running_statistics(op: Op) -> bool:
    return op.name == "batch_norm" and op.kwargs.get("training") is False


def weight_bytes(ops: Iterable[Op]) -> int:
    return sum(op.argument(1, "weight").nbytes for op in ops if op.name in _WEIGHTED)


def macs(ops: Iterable[Op]) -> int:
    """The multiply-adds of convolutions and dense layers, which are most of a model's work."""
    weighted = (op for op in ops if op.name in _WEIGHTED)
    return sum(
        math.prod(op.outputs[0].shape) * math.prod(op.argument(1, "weight").shape[1:])
        for op in weighted
    )


def is_affine(op: Op, varying: Container[Value]) -> bool:
    """Whether the operation is provably affine in its `varying` inputs taken together."""
    moved = [value for value in op.inputs if value in varying]
    if not all(value.dtype.is_floating_point for value in op.outputs):
        return False
    if op.name in _SUMS:
        return True
    if len(moved) != 1:
        return False
    if op.name in _PRODUCTS:
        return True
    divides = op.name == "div" and op.kwargs.get("rounding_mode") is None
    linear = op.name in _LINEAR_IN_FIRST or divides or uses_running_statistics(op)
    return linear and op.argument(0, "input") is moved[0]


def is_rowwise(op: Op) -> bool:
    """Whether stacking images along the first axis of the inputs does the same to the output."""
    if len(op.outputs) != 1 or not op.outputs[0].shape:
        return False
    shape = op.outputs[0].shape
    if any(len(v.shape) != len(shape) or v.shape[0] != shape[0] for v in op.inputs):
        return False
    constants = leaves((op.args, op.kwargs), Tensor)
    if op.name in _BROADCASTING:
        return all(c.ndim < len(shape) or len(c) == 1 for c in constants)
    if op.name in ("cat", "concat"):
        return not constants and op.argument(1, "dim", 0) % len(shape) != 0
    if op.inputs != [op.argument(0, "input")]:
        return False
    if op.name in _SPATIAL:  # without a batch axis, these take the first axis for channels
        return op.name == "interpolate" or len(shape) == int(op.name[-2]) + 2
    if op.name == "layer_norm":
        return len(op.argument(1, "normalized_shape")) < len(shape)
    if op.name == "linear":
        return len(shape) > 1
    return op.name in _PER_IMAGE or uses_running_statistics(op)


def surely_vectorises(op: Op) -> bool:
    floating = all(value.dtype.is_floating_point for value in op.inputs)
    return (
        (floating and op.name in _VECTORISABLE)
        or uses_running_statistics(op)
        or op.name in FUSED_ATTENTION
        or is_rowwise(op)
    )


def channel_axis(op: Op, output: Value) -> int | None:
    """Follow the axis that convolutions and dense layers treat as features."""
    rank = len(output.shape)
    source = next((v for v in op.inputs if v.channel_axis is not None), None)
    if op.name in _CHANNELS_FIRST:
        return 1
    if op.name in ("linear", "multi_head_attention_forward"):
        return rank - 1
    if source is None or source.channel_axis is None or op.name in _REORDERINGS:
        return None
    axis, before = source.channel_axis, len(source.shape)
    if op.name == "permute":
        order = [dim % rank for dim in _axes(op)]
        return order.index(axis)
    if op.name == "transpose":
        first, second = (dim % rank for dim in _axes(op))
        return {first: second, second: first}.get(axis, axis)
    if source.shape == output.shape or (op.name in ("cat", "concat", "pad") and rank == before):
        others = {v.channel_axis for v in op.inputs if v.shape == source.shape} - {axis, None}
        return None if others else axis
    if axis == before - 1 and output.shape[-1:] == source.shape[-1:]:
        return rank - 1
    return 1 if axis == 1 and output.shape[:2] == source.shape[:2] else None


def _axes(op: Op) -> list[int]:
    given = (a if isinstance(a, tuple | list) else [a] for a in (*op.args, *op.kwargs.values()))
    return [axis for group in given for axis in group if isinstance(axis, int)]
