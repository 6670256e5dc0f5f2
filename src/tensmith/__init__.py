"""Tensmith compiles a PyTorch model to native code that runs without PyTorch."""

from typing import TYPE_CHECKING, Any

from tensmith.errors import TensmithError
from tensmith.hooks import register_post_compile_hook, register_pre_compile_hook
from tensmith.runtime.model import load

__all__ = [
    "TensmithError",
    "compile",
    "load",
    "register_post_compile_hook",
    "register_pre_compile_hook",
]

if TYPE_CHECKING:
    from tensmith.compiled import compile
else:

    def __getattr__(name: str) -> Any:
        """`compile` is imported when it is first used, because it alone needs PyTorch."""
        if name != "compile":
            raise AttributeError(f"module 'tensmith' has no attribute {name!r}")
        from tensmith.extras import require

        require("torch", "torch", "compiling a model")
        from tensmith.compiled import compile

        return compile
