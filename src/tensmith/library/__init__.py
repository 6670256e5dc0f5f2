"""The built-in kernels: Python functions that turn a stage into kernel IR."""
