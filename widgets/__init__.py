"""The notebook dashboard."""
