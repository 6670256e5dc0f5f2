"""Tensmith compiles a PyTorch model to native code that runs without PyTorch."""

from tensmith.errors import TensmithError

__all__ = ["TensmithError"]
