"""`tensmith.jit`, and the launch of a kernel wherever its tensors are."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tensmith.errors import TensmithError
from tensmith.language.arguments import read_arguments, torch_type
from tensmith.language.grids import extents_of
from tensmith.language.launch_cache import LaunchCache
from tensmith.language.source import JitFunction, KernelSource
from tensmith.language.translation import Kind
from tensmith.language.variant import Specialisation

# Triton's settings of a launch, which mean nothing to a CPU.
_GPU_SETTINGS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "waves_per_eu")
_HIDDEN = "Dynamo cannot trace a Tensmith kernel, so launch it outside torch.cond and while_loop"


def jit(fn: Callable[..., Any]) -> "JitKernel":
    """Makes a function in the language of `tensmith.language` a kernel, or a helper of kernels."""
    return JitKernel(fn)


class JitKernel(JitFunction):
    """A function with `@tensmith.jit`, which `kernel[grid](...)` launches."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        functools.update_wrapper(self, function)
        self._variants: dict[tuple[Any, ...], Specialisation] = {}
        self._launch_cache = LaunchCache(self._source)
        self._hidden: Any = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        name = self._source.name
        raise TensmithError(f"outside a kernel, {name} needs a grid: {name}[grid](...)")

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        if "torch._dynamo" not in sys.modules:
            return functools.partial(self._launch, grid)
        # Dynamo must not look inside.
        self._hidden = self._hidden or sys.modules["torch"].compiler.disable(
            self._launch, reason=_HIDDEN
        )
        return functools.partial(self._hidden, grid)

    def __repr__(self) -> str:
        return f"<kernel {self._source.name}>"

    def _launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> None:
        if self._launch_cache.run(grid, args, kwargs):
            return
        source = self._source
        settings = {x: kwargs[x] for x in _GPU_SETTINGS if x in kwargs.keys() - source.parameters}
        named = _bind(source, args, {x: kwargs[x] for x in kwargs if x not in settings})
        kinds, arrays, numbers = read_arguments(source, named)
        extents = extents_of(source.name, grid, named | settings, torch_type("SymInt"))
        variant = self._variant(kinds, settings)
        if _is_tracing(arrays):
            _trace(variant, extents, arrays, numbers)
        elif prepared := variant.run(extents, arrays, numbers):
            self._launch_cache.remember(prepared, args, kwargs, named, arrays)

    def _variant(self, kinds: Sequence[Kind], settings: Mapping[str, Any]) -> Specialisation:
        variant = self._variants.get(key := (*kinds, *settings.items()))
        if variant is None or not variant.captures.are_current():
            variant = self._variants[key] = Specialisation(self._source, kinds, settings)
        return variant


def _bind(source: KernelSource, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    try:
        bound = source.signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TensmithError(
            f"{source.name} takes ({', '.join(source.parameters)}), but: {error}"
        ) from None
    bound.apply_defaults()
    return dict(bound.arguments)


def _is_tracing(arrays: Sequence[Any]) -> bool:
    if not (tensors := [x for x in arrays if not isinstance(x, np.ndarray)]):
        return False
    torch = sys.modules["torch"]
    if set(map(type, tensors)) <= {torch.Tensor, torch.nn.Parameter}:
        return bool(torch.compiler.is_exporting())
    from tensmith.frontends.torch.internals import is_traced

    return any(map(is_traced, tensors))


def _trace(
    variant: Specialisation, grid: Sequence[Any], arrays: Sequence[Any], numbers: Sequence[Any]
) -> None:
    if any(isinstance(x, np.ndarray) for x in arrays):
        raise TensmithError(f"in a model, {variant.program.name} takes tensors and no NumPy arrays")
    from tensmith.frontends.torch.aten.launches import trace_launch

    trace_launch(variant, grid, arrays, numbers)
