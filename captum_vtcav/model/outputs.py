"""From whatever a model returns to class scores, and from targets to class indices."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from captum_vtcav.model import operations
from captum_vtcav.model.inputs import precise
from captum_vtcav.model.tape import Tape, Value
from captum_vtcav.model.twin import Twin

Target = int | np.integer[Any] | tuple[int, ...] | Sequence[Any] | Tensor | np.ndarray | None


def main_tensor(output: Any) -> Tensor | None:
    """The tensor itself, the `logits` of an object or dict, or the head of a tuple."""
    if isinstance(output, Tensor):
        return output
    if isinstance(output, Mapping):
        output = output.get("logits")
    elif hasattr(output, "logits"):
        output = output.logits
    elif isinstance(output, tuple | list) and output:
        output = output[0]
    return output if isinstance(output, Tensor) else None


def with_main_tensor(output: Any, tensor: Tensor) -> Any:
    if isinstance(output, Tensor):
        return tensor
    if isinstance(output, tuple | list):
        items = [tensor if item is main_tensor(output) else item for item in output]
        return getattr(output, "_make", type(output))(items)
    changed = copy.copy(output)
    if isinstance(output, Mapping):
        changed["logits"] = tensor
    else:
        changed.logits = tensor
    return changed


def adapt_output(twin: Twin, *, unwrapped: bool, negated: bool) -> None:
    """Make the twin's model return its bare logits, or their negation, or both."""

    def adapt(module: object, args: Any, output: Any) -> Any:
        tensor = main_tensor(output)
        if tensor is None:
            return output
        tensor = -tensor if negated else tensor
        return tensor if unwrapped else with_main_tensor(output, tensor)

    if "" in twin.modules:
        twin.modules[""].register_forward_hook(adapt)
    elif negated:
        raise ValueError("To explain the negative class, the explainer must wrap a single module.")


@dataclass(frozen=True)
class Head:
    """The logits on a tape. A single logit z stands for two classes, with scores -z and z."""

    value: Value
    shape: tuple[int, ...]
    independent: bool
    """Whether each class has a sigmoid of its own, and no softmax ties them together."""

    @classmethod
    def of(cls, tape: Tape, multi_label: bool | None) -> Head:
        output = tape.output
        if output is None:
            raise ValueError(
                "The model must return logits that depend on the image: a tensor, an object or "
                "dict with `logits`, or a tuple that starts with them."
            )
        if output.shape[:1] not in ((), (1,)) and len(output.shape) > 1:
            raise ValueError(f"For one image the model returned shape {output.shape}, not one row.")
        value, squashes = output, []
        source = output
        while (op := source.producer) is not None:
            if op.name in operations.SQUASHES:
                value = op.inputs[0]
                squashes.append(op.name)
            elif op.name not in operations.RESHAPES | operations.CASTS | {"log", "exp"}:
                break
            source = op.inputs[0]
        if squashes and tape.obstacle is not None:
            raise ValueError(
                f"The model ends in {squashes[0]}, which cannot be stepped over because "
                f"{tape.obstacle}. Pass a model that returns logits."
            )
        if not squashes and _are_probabilities(tape.known.get(output)):
            raise ValueError(
                "The model's outputs are positive and sum to 1, so they are probabilities. "
                "Pass a model that returns logits."
            )
        shape = output.shape[1:] if len(output.shape) > 1 else (math.prod(output.shape),)
        if multi_label is None:
            multi_label = any("sigmoid" in name for name in squashes)
        return cls(value, shape, multi_label or math.prod(shape) == 1)

    @property
    def one_logit(self) -> bool:
        return math.prod(self.shape) == 1

    @property
    def n_classes(self) -> int:
        return max(math.prod(self.shape), 2)

    def scores(self, stacked: Tensor) -> Tensor:
        logits = precise(stacked.reshape(len(stacked), -1))
        return torch.cat([-logits, logits], 1) if self.one_logit else logits

    def seeds(self, classes: Tensor) -> Tensor:
        """The gradient of each row's score for its class, at the logits."""
        if self.one_logit:
            return 2.0 * classes[:, None] - 1
        return (classes[:, None] == torch.arange(self.n_classes, device=classes.device)).float()

    def probabilities(self, scores: Tensor) -> Tensor:
        return scores.sigmoid() if self.independent else scores.softmax(-1)

    def classes(self, target: Target, n_rows: int) -> Tensor:
        """Captum's `target` as one class index per row."""
        if isinstance(target, Tensor | np.ndarray):
            target = target.reshape(-1).tolist() * (n_rows if math.prod(target.shape) == 1 else 1)
        if not isinstance(target, list | range):
            return torch.full((n_rows,), self.index(target))
        if len(target) != n_rows:
            raise ValueError(f"Got {len(target)} targets for {n_rows} images.")
        return torch.tensor([self.index(item) for item in target])

    def targets(self, classes: Tensor) -> list[Any]:
        """The inverse of `classes`."""
        if len(self.shape) == 1 or self.one_logit:
            return classes.tolist()
        return [tuple(map(int, np.unravel_index(index, self.shape))) for index in classes.tolist()]

    def index(self, target: Any) -> int:
        if target is None:
            if self.one_logit:
                return 1
            raise ValueError(f"The model has {self.n_classes} outputs: choose one with `target`.")
        parts = target if isinstance(target, tuple) else (target,)
        parts = tuple(part.item() if isinstance(part, Tensor) else part for part in parts)
        if not all(isinstance(part, int | np.integer) for part in parts):
            raise TypeError(f"A target is a class index, not {target!r}.")
        shape = self.shape if len(parts) > 1 else (self.n_classes,)
        if len(parts) != len(shape) or not all(
            0 <= part < size for part, size in zip(parts, shape, strict=True)
        ):
            raise ValueError(
                f"Target {target} is not one of the model's {self.n_classes} classes "
                f"(0 to {self.n_classes - 1}, output shape {self.shape})."
            )
        return int(np.ravel_multi_index(parts, shape))


def _are_probabilities(output: Tensor | None) -> bool:
    if output is None or output.numel() < 2 or not output.is_floating_point():
        return False
    tolerance = max(4 * torch.finfo(output.dtype).eps, 2e-6)
    inside = bool((output >= 0).all()) and output.count_nonzero().item() > 1
    return inside and abs(float(precise(output).sum()) - 1) < tolerance
