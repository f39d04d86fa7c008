"""Periodic evaluation of the teacher and its pseudo-labels during a run."""
