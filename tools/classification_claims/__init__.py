"""The modules of tools/classification_study.py."""
