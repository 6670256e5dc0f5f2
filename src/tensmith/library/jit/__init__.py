"""Lowers users' kernels, which are programs on tiles, to the kernel IR."""
