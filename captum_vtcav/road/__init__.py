"""ROAD: remove pixels, fill them in without a trace of the mask, and ask the model again."""
