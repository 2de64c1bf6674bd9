"""What the user has chosen."""

from __future__ import annotations

from typing import Any

import traitlets
from traitlets import TraitError

from captum_vtcav.cams.formulas import check_method
from captum_vtcav.cams.members import name_members
from captum_vtcav.plots.pictures import OPACITY
from captum_vtcav.road.thresholding import DEFAULT_TOP_K
from captum_vtcav.widgets.analysis import Analysis


class Selection(traitlets.HasTraits):
    """Read, set and `observe` these from Python; the controls follow."""

    tab = traitlets.Unicode()
    image = traitlets.CInt(0, help="The position among the images.")
    layer = traitlets.Unicode(None, allow_none=True)
    concept = traitlets.Unicode(None, allow_none=True)
    target = traitlets.Any(None, help="A class index or name. None follows the top class.")
    opacity = traitlets.Float(OPACITY, min=0, max=1)
    members = traitlets.Any(tuple(name_members(None)), help="The CAM names in the ensemble.")
    top_k = traitlets.Enum(DEFAULT_TOP_K, None, allow_none=True, help="None follows the best k.")

    def __init__(self, analysis: Analysis, tabs: list[str]) -> None:
        self._analysis, self._tabs = analysis, tabs
        super().__init__(tab=tabs[0])
        self.layer = analysis.layers[-1] if analysis.layers else None
        self.concept = analysis.cavs.concepts[0] if analysis.cavs else None

    @traitlets.validate("tab", "layer", "concept")
    def _known_name(self, proposal: Any) -> Any:
        name, value, cavs = proposal["trait"].name, proposal["value"], self._analysis.cavs
        options = {
            "tab": self._tabs,
            "layer": self._analysis.layers,
            "concept": cavs.concepts if cavs else [],
        }[name]
        if value not in options and (options or value is not None):
            raise TraitError(f"There is no {name} {value!r}. Choose from {options}.")
        return value

    @traitlets.validate("image")
    def _known_image(self, proposal: Any) -> Any:
        count = len(self._analysis.gallery)
        if not 0 <= proposal["value"] < max(count, 1):
            raise TraitError(f"There is no image {proposal['value']} among the {count}.")
        return proposal["value"]

    @traitlets.validate("target")
    def _known_class(self, proposal: Any) -> int | None:
        analysis = self._analysis
        if proposal["value"] is None:
            return None
        if analysis.classes is None and len(analysis.gallery):
            analysis.look(self.image).task().run()
        if analysis.classes is None:
            raise TraitError("Classes are known once there is an image.")
        try:
            return analysis.classes.index(proposal["value"])
        except (ValueError, TypeError) as error:
            raise TraitError(str(error)) from None

    @traitlets.validate("members")
    def _known_members(self, proposal: Any) -> tuple[str, ...]:
        names = [proposal["value"]] if isinstance(proposal["value"], str) else proposal["value"]
        try:
            return tuple(dict.fromkeys(map(check_method, names)))
        except ValueError as error:
            raise TraitError(str(error)) from None

    def __repr__(self) -> str:
        values = ", ".join(f"{name}={getattr(self, name)!r}" for name in self.trait_names())
        return f"Selection({values})"
