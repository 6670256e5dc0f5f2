"""Loads, compiles and checks the model that a command names. All of it needs torch."""
