"""Batched prediction, its output files, visualization and active learning."""
