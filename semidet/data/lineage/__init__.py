"""Tracking of the labeled images that a model and its ancestors were trained on."""
