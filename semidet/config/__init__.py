"""`TrainConfig` (user input), `resolve_config`, and the models that are built from its result."""
