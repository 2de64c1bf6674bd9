"""MetaCAM as a Captum layer attribution."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

import torch
from torch import Tensor

from captum_vtcav.cams.explanation import METACAM, MetaCAMExplanation
from captum_vtcav.cams.members import Fusion, Member, MemberMaps, Methods, name_members
from captum_vtcav.cams.single import CAMMethod
from captum_vtcav.cams.study import Study, name_groups
from captum_vtcav.images.sources import digest
from captum_vtcav.model.inputs import Inputs, TensorOrTuple, isolated, like_inputs
from captum_vtcav.model.layout import Layout
from captum_vtcav.model.outputs import Target
from captum_vtcav.model.twin import Layer, Model
from captum_vtcav.plugin import captum_method
from captum_vtcav.results import progress_bar
from captum_vtcav.road.masks import keep_top, random_map
from captum_vtcav.road.probe import PERCENTILES, Probe, Removal
from captum_vtcav.road.results import CONTROL
from captum_vtcav.road.thresholding import TopK, check_top_k, cut_at_best, sweep, threshold


class MetaCAMEnsemble(CAMMethod):
    """MetaCAM (Kaczmarek et al., 2023): the pixels on which many CAM methods agree.

    The members' maps are scaled to [0, 1] and summed. The top k per cent of the sum are kept, for
    the k with the best ROAD score.

    Args:
        methods: CAM names or Captum attribution objects, in a list or by name. By default the
            paper's six groups without scorecam; "all" is the paper's eleven methods.
        fusion: "consensus"; or a mean, which is not thresholded unless `top_k` is given: "mean",
            or weighted by ROAD as "road", "road_minmax", "road_exp" or "road_softmax".
        top_k: A percentage, or several to choose from. By default 10 to 45, and 100.
        percentiles, noise, seed, multi_label: As for `ROADMetric`.

    Example:
        >>> MetaCAMEnsemble(model, "layer4").attribute(x, target=281)  # (N, 1, H, W)
    """

    def __init__(
        self,
        forward_func: Model,
        layer: Layer | None = None,
        methods: Methods = None,
        fusion: Fusion = "consensus",
        top_k: TopK = None,
        *,
        percentiles: Sequence[float] = PERCENTILES,
        noise: float = 0.01,
        seed: int = 0,
        multi_label: bool | None = None,
        layout: Layout | None = None,
    ) -> None:
        super().__init__(forward_func, layer, layout)
        if fusion not in get_args(Fusion):
            raise ValueError(f"Unknown fusion {fusion!r}. Choose from {get_args(Fusion)}.")
        self.members, self.fusion, self.multi_label = name_members(methods), fusion, multi_label
        if reserved := {METACAM, CONTROL} & set(self.members):
            raise ValueError(f"A member cannot be called {reserved.pop()!r}.")
        self.top_k = check_top_k(100 if top_k is None and fusion != "consensus" else top_k)
        self.removal = Removal(percentiles, noise, seed)

    @captum_method
    def attribute(
        self,
        inputs: TensorOrTuple,
        target: Target = None,
        additional_forward_args: Any = None,
        *,
        internal_batch_size: int | None = None,
    ) -> TensorOrTuple:
        """(N, 1, *size) in [0, 1]."""
        probe = self._probe(
            self.members, inputs, target, additional_forward_args, internal_batch_size
        )
        images = torch.arange(len(probe.inputs))
        members = MemberMaps.compute(self.members, probe)
        fused = members.fuse(list(self.members), self.fusion, probe, images)
        if len(self.top_k) == 1:
            return like_inputs(inputs, keep_top(fused, self.top_k))
        cut, _ = cut_at_best(fused, sweep(probe, fused, self.top_k, images), self.top_k)
        return like_inputs(inputs, cut[:, None])

    @isolated
    def explain(
        self,
        inputs: TensorOrTuple,
        target: Target = None,
        additional_forward_args: Any = None,
        *,
        score_members: bool = True,
        internal_batch_size: int | None = None,
        progress: bool = True,
    ) -> MetaCAMExplanation:
        """The map with its members, curves and scores, beside a random control.

        Args:
            score_members: Give each member the same thresholding and scores, at a sweep each.
        """
        probe = self._probe(
            self.members, inputs, target, additional_forward_args, internal_batch_size
        )
        members = MemberMaps.compute(self.members, probe)
        fused = members.fuse(
            list(self.members), self.fusion, probe, torch.arange(len(probe.inputs))
        )
        rivals = {METACAM: fused} | (members.maps if score_members else {})
        rivals[CONTROL] = self._control(probe).expand_as(fused)
        tuned = {}
        with progress_bar("thresholds", len(rivals), progress, "map") as bar:
            for name, maps in rivals.items():
                tuned[name] = threshold(probe, maps, self.top_k)
                bar.update()
        return MetaCAMExplanation(
            fused=fused[:, None].cpu(),
            members={name: maps[:, None].cpu() for name, maps in members.maps.items()},
            dropped=members.dropped,
            tuned=tuned,
            images=probe.inputs.images.to("cpu", copy=True),
        )

    @isolated
    def search(
        self,
        inputs: TensorOrTuple,
        target: Target = None,
        additional_forward_args: Any = None,
        *,
        groups: Mapping[str, Methods] | None = None,
        resume: Study | None = None,
        internal_batch_size: int | None = None,
        progress: bool = True,
    ) -> Study:
        """Score every combination of `groups`, by default the paper's six.

        Ctrl-C returns the combinations that are finished. Pass that study as `resume` to go on.
        """
        named, members = name_groups(groups)
        probe = self._probe(members, inputs, target, additional_forward_args, internal_batch_size)
        study = self._blank_study(named, members, probe)
        if resume is not None:
            study.require_alike(resume)
            if study.subjects != resume.subjects:
                raise ValueError("The study to resume is of other images or targets.")
            study = replace(copy.deepcopy(replace(resume, members={})), members=members)
        try:
            self._fill(study, probe, progress)
        except KeyboardInterrupt:
            done = f"{int(study.finished.sum())} of {study.finished.numel()}"
            warnings.warn(f"Interrupted after {done} ensembles; resume= continues.", stacklevel=3)
        return study

    @classmethod
    def get_name(cls) -> str:
        return "MetaCAM Ensemble"

    def _probe(
        self,
        members: Mapping[str, Member],
        inputs: TensorOrTuple,
        target: Target,
        extra: Any,
        size: int | None,
    ) -> Probe:
        network = self._network(members.values(), size, self.multi_label)
        return Probe.of(network, Inputs.of(inputs, extra), target, self.removal)

    def _control(self, probe: Probe) -> Tensor:
        images = probe.inputs.images
        return random_map(images.shape[2:], self.removal.seed).to(images.device)[None]

    def _blank_study(
        self, groups: dict[str, list[str]], members: dict[str, Any], probe: Probe
    ) -> Study:
        shape = len(probe.inputs), 2 ** len(groups) - 1
        return Study(
            groups,
            members,
            self.top_k,
            settings=f"{self.fusion}, {self.removal}",
            subjects=list(
                zip(map(digest, probe.inputs.images), probe.classes.tolist(), strict=True)
            ),
            finished=torch.zeros(shape, dtype=torch.bool),
            scores=torch.zeros(shape),
            scores_random_ties=torch.zeros(shape),
            k=torch.zeros(shape),
            control=torch.zeros(shape[0], 2),
        )

    def _fill(self, study: Study, whole: Probe, progress: bool) -> None:
        combinations, first = study.combinations, torch.zeros(1, dtype=torch.long)
        with progress_bar("ensembles", int((~study.finished).sum()), progress, "ensemble") as bar:
            for image in (~study.finished.all(1)).nonzero()[:, 0].tolist():
                rows = slice(image, image + 1)
                probe = Probe(whole.network, whole.inputs[rows], whole.classes[rows], self.removal)
                members = MemberMaps.compute(study.members, probe)
                control = threshold(probe, self._control(probe), self.top_k)
                study.control[image] = torch.cat([control.score_together, control.score])
                todo = (~study.finished[image]).nonzero()[:, 0]
                on_cpu = probe.inputs.images.device.type == "cpu"
                for batch in todo.split(
                    1 if on_cpu else max(1, probe.maps_at_once // len(self.top_k))
                ):
                    names = [study.member_names(combinations[index]) for index in batch]
                    fused = torch.cat([members.fuse(n, self.fusion, probe, first) for n in names])
                    result = threshold(probe, fused, self.top_k, first.expand(len(batch)))
                    study.scores[image, batch] = result.score_together
                    study.scores_random_ties[image, batch] = result.score
                    study.k[image, batch] = result.k.float()
                    study.finished[image, batch] = True
                    bar.update(len(batch))
