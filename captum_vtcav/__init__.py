"""Visual-TCAV and MetaCAM with ROAD, as Captum attributions."""

from captum_vtcav.adapters import quantus_explain_func
from captum_vtcav.cams.metacam import MetaCAMEnsemble
from captum_vtcav.cams.single import ClassActivationMap
from captum_vtcav.concepts.attributors import ConceptAttribution, ConceptMap
from captum_vtcav.concepts.cav import CAV
from captum_vtcav.concepts.cavset import CAVSet
from captum_vtcav.concepts.checks.deletion import concept_deletion
from captum_vtcav.concepts.checks.localisation import concept_localisation
from captum_vtcav.concepts.checks.stability import concept_stability
from captum_vtcav.concepts.checks.tcav import tcav_scores
from captum_vtcav.concepts.discovery import discover_concepts
from captum_vtcav.concepts.fitting import fit_cavs
from captum_vtcav.concepts.visual_tcav import VisualTCAV
from captum_vtcav.images.datasets import dtd_textures, random_negatives
from captum_vtcav.images.labels import read_labels
from captum_vtcav.images.regions import Regions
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
    "Regions",
    "VisualTCAV",
    "concept_deletion",
    "concept_localisation",
    "concept_stability",
    "discover_concepts",
    "dtd_textures",
    "fit_cavs",
    "list_layers",
    "quantus_explain_func",
    "random_negatives",
    "read_labels",
    "tcav_scores",
]
