"""Loads a model by its name or path. Only `sources.py` and `shapes.py` work without torch."""
