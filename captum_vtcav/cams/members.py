"""The members of an ensemble: naming them, computing their maps, and fusing those."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from captum_vtcav.cams.formulas import FORMULAS, check_method, class_activation_maps
from captum_vtcav.model.maps import ratio, unit_range
from captum_vtcav.road.explainers import Explainer, explain_with, explainer_name, split_options
from captum_vtcav.road.probe import Probe, combined

Member = str | Explainer
Methods = str | Sequence[Member] | Mapping[str, Member] | None
Fusion = Literal["consensus", "mean", "road", "road_minmax", "road_exp", "road_softmax"]

PAPER_GROUPS = {
    "A": ("hirescam", "gradcam_elementwise"),
    "B": ("gradcam", "gradcam++"),
    "C": ("xgradcam",),
    "D": ("ablationcam", "scorecam"),
    "E": ("layercam",),
    "F": ("fullgrad",),
}


def name_members(methods: Methods) -> dict[str, Member]:
    if methods is None:
        methods = [name for group in PAPER_GROUPS.values() for name in group if name != "scorecam"]
    elif isinstance(methods, str):
        methods = [m for m in FORMULAS if m != "randomcam"] if methods == "all" else [methods]
    if isinstance(methods, Mapping):
        named = dict(methods)
    else:
        named = {}
        for member in methods if isinstance(methods, Iterable) else [methods]:
            add_member(named, member)
    if not named:
        raise ValueError("An ensemble needs at least one member.")
    for member in named.values():
        check_method(member) if isinstance(member, str) else split_options(member)
    return named


def add_member(named: dict[str, Member], member: Member) -> str:
    """Its name, numbered if another member has it already."""
    base = name = member if isinstance(member, str) else explainer_name(member)
    number = 1
    while name in named and not _same(named[name], member):
        number += 1
        name = f"{base} {number}"
    named[name] = member
    return name


def _same(first: Any, second: Any) -> bool:
    return first is second or (isinstance(first, str) and first == second)


@dataclass(frozen=True)
class MemberMaps:
    maps: dict[str, Tensor]
    """(N, *size) in [0, 1]; zero where the member is dropped."""
    dropped: list[dict[str, str]]
    """For each image, the members that are left out and why."""

    @classmethod
    def compute(cls, members: Mapping[str, Member], probe: Probe) -> MemberMaps:
        names = list({member: None for member in members.values() if isinstance(member, str)})
        seed = probe.removal.seed
        cams = class_activation_maps(probe.network, probe.inputs, probe.classes, names, seed)
        return cls.of(
            {
                name: cams[member]
                if isinstance(member, str)
                else explain_with(member, probe, check=False)
                for name, member in members.items()
            }
        )

    @classmethod
    def of(cls, unscaled: Mapping[str, Tensor]) -> MemberMaps:
        raw = torch.stack(list(unscaled.values()))
        finite = raw.flatten(2).isfinite().all(2)
        scaled = unit_range(raw, 2).masked_fill_(
            ~finite.view(*finite.shape, *[1] * (raw.ndim - 2)), 0
        )
        maps, names = dict(zip(unscaled, scaled, strict=True)), list(unscaled)
        dropped: list[dict[str, str]] = [{} for _ in raw[0]]
        was_finite = finite.tolist()
        for member, row in (~scaled.flatten(2).any(2)).nonzero().tolist():
            dropped[row][names[member]] = (
                "its map is constant" if was_finite[member][row] else "its map is not finite"
            )
        for row, reasons in enumerate(dropped):
            if len(reasons) == len(maps):
                causes = "; ".join(f"{name}: {reason}" for name, reason in reasons.items())
                raise ValueError(f"The ensemble has no valid member for row {row} ({causes}).")
        return cls(maps, dropped)

    def fuse(self, names: Sequence[str], fusion: Fusion, probe: Probe, images: Tensor) -> Tensor:
        """(len(images), *size) in [0, 1], before any thresholding."""
        maps = torch.stack([self.maps[name][images] for name in names], 1)
        if not fusion.startswith("road"):
            return weighted_sum(maps)
        valid, owners = maps.flatten(2).any(2), images.repeat_interleave(len(names))
        scores = combined(probe.confidences(maps.flatten(0, 1), "random", owners))
        return weighted_sum(maps, road_weights(scores.view(valid.shape).to(maps), valid, fusion))


def weighted_sum(maps: Tensor, weights: Tensor | None = None) -> Tensor:
    """(N, *size) in [0, 1], from maps (N, members, *size)."""
    weighted = (
        maps if weights is None else maps * weights.view(*weights.shape, *[1] * (maps.ndim - 2))
    )
    return unit_range(weighted.sum(1), 1)


def road_weights(scores: Tensor, valid: Tensor, fusion: Fusion) -> Tensor:
    """(N, members). Where the rule leaves no weight at all, the valid members count equally."""
    best = scores.where(valid, -torch.inf).amax(1, keepdim=True)
    if fusion == "road":
        weights = scores.relu()
    elif fusion == "road_minmax":
        worst = scores.where(valid, torch.inf).amin(1, keepdim=True)
        weights = ratio(scores - worst, best - worst)
    elif fusion == "road_exp":
        weights = scores.exp()
    else:
        lift = torch.where(best > 1e-30, 10 ** (1 - best.log10()).ceil(), 1)
        weights = (lift * (scores - best)).exp()
    weights = weights.where(valid, 0)
    return weights.where(weights.any(1, keepdim=True), valid.to(weights.dtype))
