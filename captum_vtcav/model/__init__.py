"""Running the user's model. The only place that knows about hooks and recorded operations."""
