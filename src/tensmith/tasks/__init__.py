"""Whole jobs, from a model's name to text. Saved, they need neither PyTorch nor a compiler."""

from tensmith.tasks.generator import Generator, Reply

__all__ = ["Generator", "Reply"]
