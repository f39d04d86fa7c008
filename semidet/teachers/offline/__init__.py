"""The offline labeler: a burn-in detector and frozen foundation models label the unlabeled images once."""
