"""`tensmith.jit`, and the launch of a kernel wherever its tensors are."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tensmith.errors import TensmithError
from tensmith.language.arguments import read_arguments, torch_type
from tensmith.language.grids import extents_of
from tensmith.language.source import Function, Source
from tensmith.language.variant import Variant

# Triton's settings of a launch, which mean nothing to a CPU.
_GPU_SETTINGS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "waves_per_eu")


def jit(fn: Callable[..., Any]) -> "Kernel":
    """Makes a function in the language of `tensmith.language` a kernel, or a helper of kernels."""
    return Kernel(fn)


class Kernel(Function):
    """`kernel[grid](...)` launches it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        functools.update_wrapper(self, function)
        self._variants: dict[tuple[Any, ...], Variant] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        name = self._source.name
        raise TensmithError(f"outside a kernel, {name} needs a grid: {name}[grid](...)")

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        torch = sys.modules.get("torch")
        if torch and torch.compiler.is_dynamo_compiling():  # which must not look inside
            return functools.partial(torch.compiler.disable(self._launch), grid)
        return functools.partial(self._launch, grid)

    def __repr__(self) -> str:
        return f"<kernel {self._source.name}>"

    def _launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> None:
        source = self._source
        own = source.signature.parameters
        settings = {x: kwargs.pop(x) for x in _GPU_SETTINGS if x in kwargs and x not in own}
        named = _bind(source, args, kwargs)
        arguments = read_arguments(source, named)
        extents = extents_of(source.name, grid, named | settings, torch_type("SymInt"))
        key = *arguments.kinds, *settings.items()
        variant = self._variants.get(key)
        if variant is None or not variant.translation.is_current():
            variant = self._variants[key] = Variant(source, arguments.kinds, settings)
        tensors = [x for x in arguments.arrays if not isinstance(x, np.ndarray)]
        if not (tensors and _is_tracing(tensors)):
            variant.run(extents, arguments.arrays, arguments.numbers)
            return
        if len(tensors) < len(arguments.arrays):
            raise TensmithError(f"in a model, {source.name} takes tensors and no NumPy arrays")
        from tensmith.frontend.aten.launches import trace_launch

        trace_launch(variant, extents, tensors, arguments.numbers)


def _bind(source: Source, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    names = source.signature.parameters
    named = dict(zip(names, args, strict=False)) | dict(kwargs)
    if len(args) + len(kwargs) == len(names) and list(named) == list(names):
        return named  # as in most launches, at a fraction of the cost
    try:
        bound = source.signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TensmithError(f"{source.name} takes ({', '.join(names)}), but: {error}") from None
    bound.apply_defaults()
    return dict(bound.arguments)


def _is_tracing(tensors: Sequence[Any]) -> bool:
    torch = sys.modules["torch"]
    if all(type(x) in (torch.Tensor, torch.nn.Parameter) for x in tensors):
        return bool(torch.compiler.is_exporting())
    from tensmith.frontend.internals import is_traced

    return any(map(is_traced, tensors))
