"""Image sources to batches."""
