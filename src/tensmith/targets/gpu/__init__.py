"""Triton kernels, and calls of the vendor's libraries through PyTorch."""
