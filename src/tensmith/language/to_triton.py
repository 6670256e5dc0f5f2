"""Hands a kernel to Triton: the same source, with Triton's names in the place of ours."""

import ast
import copy
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import CellType, FunctionType, ModuleType
from typing import Any

import torch
import triton
import triton.language
from triton.compiler.errors import CompilationError

import tensmith.language as tl
from tensmith.errors import TensmithError
from tensmith.language.dtypes import ElementType
from tensmith.language.grids import cdiv, next_power_of_2
from tensmith.language.primitive import Primitive
from tensmith.language.source import JitFunction, KernelSource
from tensmith.targets.gpu.module import CUDA_OPTIONS

_SAME = (
    (sys.modules["tensmith"], triton),
    (tl, triton.language),
    (tl.math, triton.language.math),
    (tl.random, triton.language.random),
    (tl.constexpr, triton.language.constexpr),
    (cdiv, triton.cdiv),
    (next_power_of_2, triton.next_power_of_2),
)


def launch_options(given: Mapping[str, Any], asserts: bool) -> dict[str, Any]:
    """The user's options, and those that keep subnormals and assertions in Triton."""
    # Its debug mode would also trap on an integer that wraps.
    checks = {"debug": True, "sanitize_overflow": False} if asserts else {}
    return {**given, **checks, **({} if torch.version.hip else CUDA_OPTIONS)}


class TritonConverter:
    def __init__(self) -> None:
        self._made: dict[object, Any] = {}

    def of(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self.of, value))
        if isinstance(value, tl.constexpr):
            return self.of(value.value)
        if isinstance(value, JitFunction):
            return self.function(value._source)
        if isinstance(value, Primitive | ElementType):
            return getattr(triton.language, repr(value).removeprefix("tl."))
        return next((theirs for ours, theirs in _SAME if value is ours), value)

    def function(self, source: KernelSource) -> Any:
        """The Triton function. It keeps the user's code object, so errors name their lines."""
        if source in self._made:
            return self._made[source]
        own = source.function
        code, names = own.__code__, {"__name__": own.__module__}
        cells = tuple(CellType(None) for _ in code.co_freevars)
        twin = FunctionType(code, names, own.__name__, self.of(own.__defaults__), cells)
        twin.__qualname__, twin.__module__ = own.__qualname__, own.__module__
        twin.__annotations__ = dict.fromkeys(source.constants, triton.language.constexpr)
        # Before its names, among which it may be itself.
        self._made[source] = triton.jit(twin, **source.hints)
        used = {node.id for node in ast.walk(source.definition) if isinstance(node, ast.Name)}
        outer = used & own.__globals__.keys() | set(code.co_freevars)
        names |= {name: self._outer(source, name) for name in outer}
        for cell, name in zip(cells, code.co_freevars, strict=True):
            cell.cell_contents = names[name]
        return self._made[source]

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Adds the file and line to Triton's errors, which count lines from the `def`."""
        try:
            yield
        except CompilationError as error:
            inner: Any = error
            while isinstance(cause := inner.__cause__, CompilationError) and self._source_of(cause):
                inner = cause
            if not (source := self._source_of(inner)):
                raise
            place, definition = copy.copy(inner.node), source.definition
            place.lineno += definition.lineno - 1
            place.col_offset += definition.col_offset
            reason = inner.error_message or str(inner.__cause__).strip().rpartition("\n")[2]
            raise TensmithError(source.explain(place, f"Triton refuses this: {reason}")) from error

    def _source_of(self, error: Any) -> KernelSource | None:
        sources = (
            x for x in self._made if isinstance(x, KernelSource) and hasattr(error.node, "lineno")
        )
        return next((x for x in sources if getattr(self._made[x], "src", "") == error.src), None)

    def _outer(self, source: KernelSource, name: str) -> Any:
        value = self.of(source.look_up(name))
        if _is_users_module(value):
            return self._module(value, source)
        is_constant = isinstance(value, int | float | str | tuple | triton.language.dtype | None)
        return triton.language.constexpr(value) if is_constant else value

    def _module(self, module: ModuleType, source: KernelSource) -> ModuleType:
        """A user's module, from which the kernel may take helpers and constants."""
        if (module, source) not in self._made:
            twin = self._made[module, source] = ModuleType(module.__name__)
            for name in vars(module).keys() & set(source.function.__code__.co_names):
                value = self.of(vars(module)[name])
                is_own = _is_users_module(value)
                setattr(twin, name, self._module(value, source) if is_own else value)
        result: ModuleType = self._made[module, source]
        return result


def _is_users_module(value: object) -> bool:
    return isinstance(value, ModuleType) and not value.__name__.startswith("triton")
