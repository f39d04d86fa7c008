"""Reading, validating and writing annotation files."""
