"""Tensmith compiles a PyTorch model to native code that runs without PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

from tensmith.errors import TensmithError
from tensmith.extras import require
from tensmith.hooks import register_post_compile_hook, register_pre_compile_hook
from tensmith.runtime.model import load
from tensmith.runtime.observing import unobserved

__all__ = [
    "TensmithError",
    "compile",
    "load",
    "preserve_node_ordering",
    "register_post_compile_hook",
    "register_pre_compile_hook",
    "verify",
]

if TYPE_CHECKING:
    from tensmith.frontend.ordering import preserve_node_ordering
    from tensmith.interface.compiled import compile
    from tensmith.interface.verification import verify
else:

    def __getattr__(name: str) -> Any:
        """These are imported when they are first used, for some need PyTorch."""
        modules = {
            "compile": "interface.compiled",
            "preserve_node_ordering": "frontend.ordering",
            "verify": "interface.verification",
        }
        if name in ("builder", "profiler"):
            return importlib.import_module(f"tensmith.{name}")
        if name not in modules:
            raise AttributeError(f"module 'tensmith' has no attribute {name!r}")
        require("torch", "torch", "compiling a model")
        with unobserved():
            return getattr(importlib.import_module(f"tensmith.{modules[name]}"), name)
