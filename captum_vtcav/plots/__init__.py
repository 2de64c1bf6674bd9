"""Figures from arrays and labels. Nothing here knows a model."""
