"""The trainer, optimizer, checkpoints, run directory and distributed launch."""
