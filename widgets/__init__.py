"""The notebook dashboard."""

from captum_vtcav.widgets.dashboard import Dashboard

__all__ = ["Dashboard"]
