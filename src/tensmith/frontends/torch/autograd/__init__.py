"""Backward passes, as PyTorch's own autograd derives them, and whole steps of training."""
