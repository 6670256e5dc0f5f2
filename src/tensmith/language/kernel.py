"""`tensmith.jit`, and the launch of a kernel wherever its tensors are."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensmith.errors import TensmithError
from tensmith.language.arguments import read_arguments, torch_type
from tensmith.language.grids import extents_of
from tensmith.language.repeats import Prepared, outline
from tensmith.language.source import Function, Source
from tensmith.language.translation import Translation
from tensmith.language.variant import Variant, is_interpreting

# Triton's settings of a launch, which mean nothing to a CPU.
_GPU_SETTINGS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "waves_per_eu")
_HIDDEN = "Dynamo cannot trace a Tensmith kernel, so launch it outside torch.cond and while_loop"
_KEPT_REPEATS = 256


def jit(fn: Callable[..., Any]) -> "Kernel":
    """Makes a function in the language of `tensmith.language` a kernel, or a helper of kernels."""
    return Kernel(fn)


class Kernel(Function):
    """`kernel[grid](...)` launches it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        functools.update_wrapper(self, function)
        self._variants: dict[tuple[Any, ...], Variant] = {}
        self._repeats: dict[Any, _Repeat] = {}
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
        source, values = self._source, (*args, *kwargs.values())
        shape = outline(values)
        key = (*shape, tuple(kwargs)) if shape else None
        if (repeat := self._repeats.get(key)) and self._repeat(repeat, grid, values):
            return
        given = dict(zip([*source.parameters[: len(args)], *kwargs], values, strict=False))
        own = source.parameters
        settings = {x: kwargs.pop(x) for x in _GPU_SETTINGS if x in kwargs and x not in own}
        named = _bind(source, args, kwargs)
        kinds, arrays, numbers = read_arguments(source, named)
        extents = extents_of(source.name, grid, named | settings, torch_type("SymInt"))
        variant = self._variants.get(kind := (*kinds, *settings.items()))
        if variant is None or not variant.translation.is_current():
            variant = self._variants[kind] = Variant(source, kinds, settings)
        tensors = [x for x in arrays if not isinstance(x, np.ndarray)]
        if tensors and _is_tracing(tensors):
            if len(tensors) < len(arrays):
                raise TensmithError(f"in a model, {source.name} takes tensors and no NumPy arrays")
            from tensmith.frontend.aten.launches import trace_launch

            trace_launch(variant, extents, tensors, numbers)
            return
        prepared = variant.run(extents, arrays, numbers)
        places = [n for array in arrays for n, x in enumerate(values) if x is array]
        if key and prepared and [id(values[n]) for n in places] == list(map(id, arrays)):
            if len(self._repeats) >= _KEPT_REPEATS:
                self._repeats.clear()
            defaults = {name: x for name, x in named.items() if name not in given}
            self._repeats[key] = _Repeat(variant.translation, prepared, places, [*given], defaults)

    def _repeat(self, repeat: "_Repeat", grid: Any, values: Sequence[Any]) -> bool:
        """Whether this launch could be made as the earlier one was."""
        torch = sys.modules.get("torch")
        if is_interpreting() or (torch and torch.compiler.is_exporting()):
            return False
        named = (
            repeat.defaults | dict(zip(repeat.names, values, strict=True)) if callable(grid) else {}
        )
        extents = extents_of(self._source.name, grid, named, torch_type("SymInt"))
        arrays = [values[place] for place in repeat.places]
        return (
            all(extents)
            and repeat.translation.is_current()
            and repeat.prepared.run(extents, arrays)
        )


class _Repeat(NamedTuple):
    translation: Translation
    prepared: Prepared
    places: Sequence[int]  # of the arrays, among the arguments as they were given
    names: Sequence[str]  # of those arguments
    defaults: dict[str, Any]  # the others


def _bind(source: Source, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    try:
        bound = source.signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TensmithError(
            f"{source.name} takes ({', '.join(source.parameters)}), but: {error}"
        ) from None
    bound.apply_defaults()
    return dict(bound.arguments)


def _is_tracing(tensors: Sequence[Any]) -> bool:
    torch = sys.modules["torch"]
    if set(map(type, tensors)) <= {torch.Tensor, torch.nn.Parameter}:
        return bool(torch.compiler.is_exporting())
    from tensmith.frontend.internals import is_traced

    return any(map(is_traced, tensors))
