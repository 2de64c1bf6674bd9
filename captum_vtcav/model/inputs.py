"""A checked batch of images with whatever else the model's forward takes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from captum_vtcav.model.tape import leaves, substitute

TensorOrTuple = Tensor | tuple[Tensor, ...]
RowName = Callable[[int], str]
P = ParamSpec("P")
R = TypeVar("R")


class _PerImage:
    """Marks where a tensor with one row per image goes among the arguments."""


@dataclass(frozen=True)
class Inputs:
    rows: tuple[Tensor, ...]
    """The tensors with one row per image. The first holds the images."""
    template: tuple[Any, ...]

    @classmethod
    def of(cls, inputs: TensorOrTuple, extra: Any = None, name: RowName | None = None) -> Inputs:
        """Read Captum's `inputs` and `additional_forward_args`. `name` names a row in errors."""
        arguments = inputs if isinstance(inputs, tuple) else (inputs,)
        images = arguments[0] if arguments else None
        if not isinstance(images, Tensor):
            raise TypeError(f"inputs must be a tensor of images, not {type(images).__name__}.")
        if not 3 <= images.ndim <= 5 or images.numel() == 0:
            raise ValueError(
                "inputs must be a non-empty batch of shape (N, C, L), (N, C, H, W) or "
                f"(N, C, D, H, W), not {tuple(images.shape)}."
            )
        if not images.is_floating_point():
            raise TypeError(f"inputs must be preprocessed float images, not {images.dtype}.")
        require_finite(images, name or "The image in row {}".format)
        if extra is not None:
            arguments += extra if isinstance(extra, tuple) else (extra,)
        rows: list[Tensor] = []

        def mark(tensor: Tensor) -> Tensor | _PerImage:
            if tensor.ndim == 0 or len(tensor) not in (1, len(images)):
                return tensor
            usable = tensor.clone() if tensor.is_inference() else tensor.detach()
            rows.append(usable.expand(len(images), *tensor.shape[1:]))
            return _PerImage()

        template = tuple(
            substitute(item, Tensor, mark) if leaves(item, Tensor) else item for item in arguments
        )
        return cls(tuple(rows), template)

    @property
    def images(self) -> Tensor:
        return self.rows[0]

    @property
    def signature(self) -> tuple[Any, ...]:
        return tuple(tensor.shape[1:] for tensor in self.rows)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: slice | Tensor) -> Inputs:
        return Inputs(tuple(tensor[index] for tensor in self.rows), self.template)

    def with_images(self, images: Tensor) -> Inputs:
        """Other images with the same further arguments: one for each row, or many for one row."""
        others = (tensor.expand(len(images), *tensor.shape[1:]) for tensor in self.rows[1:])
        return Inputs((images, *others), self.template)

    def to(self, device: torch.device | None, dtype: torch.dtype | None) -> Inputs:
        def move(tensor: Tensor) -> Tensor:
            return tensor.to(device=device, dtype=dtype if tensor.is_floating_point() else None)

        return Inputs(tuple(move(tensor) for tensor in self.rows), self.template)

    def arguments(self, rows: Sequence[Tensor]) -> tuple[Any, ...]:
        supply = iter(rows)
        return tuple(
            substitute(item, _PerImage, lambda _: next(supply)) if leaves(item, _PerImage) else item
            for item in self.template
        )


def require_finite(batch: Tensor, name: RowName) -> None:
    rows = batch.detach().flatten(1)
    bad = ~(rows.amin(1).isfinite() & rows.amax(1).isfinite())
    if bad.any():
        raise ValueError(f"{name(int(bad.nonzero()[0]))} contains NaN or infinity.")


def like_inputs(inputs: TensorOrTuple, result: Tensor) -> TensorOrTuple:
    """Captum's wrappers need a tuple back for a tuple, on the device of the inputs."""
    if isinstance(inputs, tuple):
        return (result.detach().to(inputs[0].device).contiguous(),)
    return result.detach().to(inputs.device).contiguous()


def precise(tensor: Tensor) -> Tensor:
    """In float32 or better, for sums."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def isolated(function: Callable[P, R]) -> Callable[P, R]:
    """Run without the caller's inference mode or autocast, with autograd off until asked for."""

    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda", enabled=False),
        ):
            return function(*args, **kwargs)

    return run
