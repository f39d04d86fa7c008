"""Optimized equivalents of torchvision operators."""
