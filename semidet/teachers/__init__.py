"""Offline pseudo-labeling with saved models."""
