"""Detects changes to a model: those made to it after tracing, and those that it makes itself."""
