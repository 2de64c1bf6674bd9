"""Whether to trust a concept score."""
