"""Shared helpers. Import them from their modules: several of them need no torch."""
