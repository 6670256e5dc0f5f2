"""Stores, loads and runs compiled models. Needs neither torch nor a C compiler."""
