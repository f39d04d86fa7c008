"""Data types shared between packages. Import them from their modules, so that `records` avoids torch."""
