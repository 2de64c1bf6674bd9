"""Class activation maps and their MetaCAM ensembles."""
