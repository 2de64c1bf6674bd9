"""Visual-TCAV and MetaCAM with ROAD, as Captum attributions."""

from captum_vtcav.adapters import quantus_explain_func
from captum_vtcav.cams.metacam import MetaCAMEnsemble
from captum_vtcav.cams.single import ClassActivationMap
from captum_vtcav.concepts.attributors import ConceptAttribution, ConceptMap
from captum_vtcav.concepts.cav import CAV
from captum_vtcav.concepts.cavset import CAVSet
from captum_vtcav.concepts.fitting import fit_cavs
from captum_vtcav.concepts.visual_tcav import VisualTCAV
from captum_vtcav.model.layout import Layout
from captum_vtcav.model.network import list_layers
from captum_vtcav.results import ConceptWarning
from captum_vtcav.road.metric import ROADMetric

__all__ = [
    "CAV",
    "CAVSet",
    "ClassActivationMap",
    "ConceptAttribution",
    "ConceptMap",
    "ConceptWarning",
    "Layout",
    "MetaCAMEnsemble",
    "ROADMetric",
    "VisualTCAV",
    "fit_cavs",
    "list_layers",
    "quantus_explain_func",
]
