"""Tensmith compiles a PyTorch or ONNX model to native code that runs without PyTorch."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

if sys.platform == "win32":  # before the imports, which need a POSIX system
    raise ImportError(
        "Tensmith does not support Windows. It is for Linux, on x86-64 and 64-bit Arm, and is "
        "untested on macOS. On Windows, run it in WSL 2 or in a Linux container."
    )

from tensmith.core.extras import require
from tensmith.core.forking import delaying_forks
from tensmith.core.hooks import register_post_compile_hook, register_pre_compile_hook
from tensmith.errors import TensmithError
from tensmith.runtime import driver as _driver  # noqa: F401  for `tensmith.runtime.driver.active`
from tensmith.runtime.model import load
from tensmith.runtime.observing import unobserved

__version__ = "0.1.0"
__all__ = [
    "Config",
    "TensmithError",
    "autotune",
    "cdiv",
    "compile",
    "heuristics",
    "jit",
    "load",
    "next_power_of_2",
    "preserve_node_ordering",
    "register_post_compile_hook",
    "register_pre_compile_hook",
    "train_step",
    "verify",
]

if TYPE_CHECKING:
    from tensmith.api import compile, train_step, verify
    from tensmith.frontends.torch.ordering import preserve_node_ordering
    from tensmith.language.autotuning import autotune
    from tensmith.language.configs import Config
    from tensmith.language.grids import cdiv, next_power_of_2
    from tensmith.language.heuristics import heuristics
    from tensmith.language.kernel import jit
else:

    def __getattr__(name: str) -> Any:
        """These are imported when they are first used, for some need PyTorch."""
        modules = {
            "Config": "language.configs",
            "autotune": "language.autotuning",
            "cdiv": "language.grids",
            "compile": "api",
            "heuristics": "language.heuristics",
            "jit": "language.kernel",
            "next_power_of_2": "language.grids",
            "preserve_node_ordering": "frontends.torch.ordering",
            "train_step": "api",
            "verify": "api",
        }
        if name in ("builder", "compat", "language", "profiler", "tasks", "testing"):
            with delaying_forks():
                return importlib.import_module(f"tensmith.{name}")
        if name not in modules:
            raise AttributeError(f"module 'tensmith' has no attribute {name!r}")
        if modules[name].startswith("frontends.torch"):
            require("torch", "torch", "compiling a model")
        with delaying_forks(), unobserved():  # A child would wait for a half-done import for ever.
            value = getattr(importlib.import_module(f"tensmith.{modules[name]}"), name)
        globals()[name] = value  # A grid calls `cdiv` at each launch.
        return value
