"""Hooks each launch of a `triton.jit` function in this process, to list its memory accesses."""

import contextvars
from collections.abc import Callable
from typing import Any

from triton.runtime import JITFunction
from triton.runtime.interpreter import InterpretedFunction

from tensmith.errors import TensmithError
from tensmith.targets.gpu.without_gpu import (
    FILE_PREFIX,
    compile_for,
    interpret,
    parse_target,
    skip_autotuning,
)

_is_inside = contextvars.ContextVar("is_inside", default=False)


def watch_launches(target: str | None, see: Callable[[str, Any], None]) -> None:
    """`see` gets each kernel's name and what it compiles to, for `target` or the GPU that it is on.

    A kernel whose tensors are on the CPU runs in Triton's interpreter.
    """

    def watched(run: Callable[..., Any]) -> Callable[..., Any]:
        def launch(fn: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
            # A model's kernels are listed as it is built, at the model's lines.
            if _is_inside.get() or fn.fn.__code__.co_filename.startswith(FILE_PREFIX):
                return run(fn, *args, grid=grid, warmup=warmup, **kwargs)
            token = _is_inside.set(True)
            try:
                is_on_cpu = any(getattr(x, "is_cpu", False) for x in (*args, *kwargs.values()))
                if target:
                    compiled = compile_for(fn, args, kwargs, target)
                elif is_on_cpu or isinstance(fn, InterpretedFunction):
                    raise TensmithError(
                        f"{fn.fn.__name__} is Triton's, and is not launched on a GPU: to list it, "
                        "add --target cuda:90 or --target hip:gfx942"
                    )
                if not is_on_cpu:
                    result = run(fn, *args, grid=grid, warmup=warmup, **kwargs)
                    see(fn.fn.__name__, compiled if target else result)
                    return result
                see(fn.fn.__name__, compiled)
                if not warmup:
                    interpret(fn, grid, args, kwargs)
                return compiled
            finally:
                _is_inside.reset(token)

        return launch

    if target:
        parse_target(target)
        skip_autotuning()
    for kind in (JITFunction, InterpretedFunction):
        kind.run = watched(kind.run)
