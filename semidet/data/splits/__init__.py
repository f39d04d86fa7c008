"""Group-aware holdout and cross-validation splits."""
