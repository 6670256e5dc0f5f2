"""`tensmith.jit`, and the launch of a kernel wherever its tensors are."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, overload

import numpy as np

from tensmith.errors import TensmithError
from tensmith.language.arguments import is_tracing, read_arguments, torch_type
from tensmith.language.compiled import CompiledKernel
from tensmith.language.grids import extents_of
from tensmith.language.launch_cache import LaunchCache
from tensmith.language.launcher import Launcher
from tensmith.language.source import JitFunction, KernelSource
from tensmith.language.translation import Kind
from tensmith.language.variant import Specialisation
from tensmith.runtime import driver
from tensmith.runtime.launch_hooks import around_launch, is_hooked

# Triton's settings of a launch, which mean nothing to a CPU.
_GPU_SETTINGS = (
    *("num_warps", "num_stages", "num_ctas", "maxnreg"),
    *("waves_per_eu", "matrix_instr_nonkdim", "kpack"),
)
_JIT_HINTS = ("do_not_specialize", "do_not_specialize_on_alignment", "noinline", "debug")

# From the grid, the built kernel's metadata and a dict of the arguments.
Describe: TypeAlias = Callable[[Any, Any, dict[str, Any]], Mapping[str, Any]]


@overload
def jit(
    fn: Callable[..., Any], *, launch_metadata: Describe | None = None, **hints: Any
) -> "JitKernel": ...
@overload
def jit(
    *, launch_metadata: Describe | None = None, **hints: Any
) -> Callable[[Callable[..., Any]], "JitKernel"]: ...
def jit(fn: Any = None, *, launch_metadata: Describe | None = None, **hints: Any) -> Any:
    """Makes a function in the language of `tensmith.language` a kernel, or a helper of kernels.

    `launch_metadata` describes a launch to the profiler. The other keywords go to Triton.
    """
    if unknown := [name for name in hints if name not in _JIT_HINTS]:
        raise TensmithError(
            f"tensmith.jit takes launch_metadata, {', '.join(_JIT_HINTS)}, not {unknown[0]}"
        )
    if launch_metadata is not None and not callable(launch_metadata):
        raise TensmithError("launch_metadata must be a function of (grid, metadata, arguments)")
    make = functools.partial(JitKernel, launch_metadata=launch_metadata, hints=hints)
    return make if fn is None else make(fn)


class JitKernel(JitFunction, Launcher):
    """A function with `@tensmith.jit`, which `kernel[grid](...)` launches."""

    def __init__(
        self, fn: Callable[..., Any], launch_metadata: Describe | None, hints: Mapping[str, Any]
    ) -> None:
        super().__init__(fn, hints)
        functools.update_wrapper(self, fn)
        self.fn, self.arg_names = fn, list(self._source.parameters)
        self.launch_metadata = launch_metadata
        self._variants: dict[tuple[Any, ...], Specialisation] = {}
        self._launch_cache = LaunchCache(self._source)

    def warmup(self, *args: Any, grid: Any = None, **kwargs: Any) -> CompiledKernel:
        """Builds the kernel, and does not run it. A `torch.dtype` may stand for a tensor."""
        named, settings = self._split(args, kwargs)
        for name, value in named.items():
            if isinstance(value, torch_type("dtype")) and name not in self._source.constants:
                device = driver.active.get_active_torch_device()
                named[name] = sys.modules["torch"].empty(1, dtype=value, device=device)
        kinds, arrays, numbers = read_arguments(self._source, named)
        variant = self._variant(kinds, settings)
        on_gpu = None if is_tracing(arrays) else variant.build(arrays, numbers)
        return CompiledKernel(self, variant, settings, on_gpu)

    def _launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> None:
        is_described = is_hooked()
        if not is_described and self._launch_cache.run(grid, args, kwargs):
            return
        source = self._source
        named, settings = self._split(args, kwargs)
        kinds, arrays, numbers = read_arguments(source, named)
        grid = grid(named | settings) if callable(grid) else grid
        extents = extents_of(source.name, grid, {}, torch_type("SymInt"))
        variant = self._variant(kinds, settings)
        if is_tracing(arrays):
            _trace(variant, extents, arrays, numbers)
        elif is_described:
            built = CompiledKernel(self, variant, settings, variant.build(arrays, numbers))
            with around_launch(self._describe(grid, built, named)):
                variant.run(extents, arrays, numbers)
        elif prepared := variant.run(extents, arrays, numbers):
            self._launch_cache.remember(prepared, args, kwargs, named, arrays)

    def _split(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The value of each parameter, and the settings for a GPU."""
        source = self._source
        settings = {x: kwargs[x] for x in _GPU_SETTINGS if x in kwargs.keys() - source.parameters}
        return _bind(source, args, {x: kwargs[x] for x in kwargs if x not in settings}), settings

    def _describe(
        self, grid: Any, built: CompiledKernel, named: Mapping[str, Any]
    ) -> dict[str, Any]:
        if self.launch_metadata is None:
            return {"name": built.name}
        given = self.launch_metadata(grid, built.metadata, dict(named))
        if not isinstance(given, Mapping):
            raise TensmithError(
                f"the launch_metadata of {built.name} must give a dict, but gave {given!r:.80}"
            )
        return {"name": built.name, **given}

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


def _trace(
    variant: Specialisation, grid: Sequence[Any], arrays: Sequence[Any], numbers: Sequence[Any]
) -> None:
    if any(isinstance(x, np.ndarray) for x in arrays):
        raise TensmithError(f"in a model, {variant.program.name} takes tensors and no NumPy arrays")
    from tensmith.frontends.torch.aten.launches import trace_launch

    trace_launch(variant, grid, arrays, numbers)
