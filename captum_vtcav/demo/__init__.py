"""Freely usable images and a pretrained model, for the demo and the tutorials."""
