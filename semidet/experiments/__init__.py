"""Training runs: baseline comparison, self-training, cross-validation and preflight checks."""
