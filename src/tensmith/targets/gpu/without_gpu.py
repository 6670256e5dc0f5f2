"""Compiles a `triton.jit` function for a GPU that is not there, or runs it in NumPy.

Triton decides between compiling and interpreting once, as it is imported, and its interpreter
works by patching `triton.language`. Here each job sets up what it needs and puts it back, so one
process can do both. Every use of Triton's private names is in this file.
"""

import functools
import inspect
import math
import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.language.extra import libdevice
from triton.runtime import Autotuner, interpreter
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction, create_function_from_signature

from tensmith.core.dtypes import BFLOAT16, FLOAT32, UINT16, Array
from tensmith.core.forking import delaying_forks, fork_safe
from tensmith.errors import TensmithError
from tensmith.targets.gpu.module import CUDA_OPTIONS

FILE_PREFIX = "<tensmith-"  # of the code that we write, which is in no file

_PATCHING = fork_safe(threading.RLock())
# Python lets an object change its class only to one with the same first base.
_COMPILABLE = type("Compilable", (InterpretedFunction, JITFunction), {})

# The interpreter has none of libdevice.
_LIBDEVICE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("cos", "sin", "tan", "cosh", "sinh", "tanh", "sqrt")},
    **{
        name: getattr(np, name)
        for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p")
    },
    **{name: getattr(np, name) for name in ("ceil", "floor", "trunc", "rint", "fmod", "pow")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("cos", "sin", "tan", "tan2")},
    "erf": lambda x: np.vectorize(math.erf, otypes=[x.dtype])(x),
    "nearbyint": np.rint,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
# What the interpreter replaces in `triton.language.core` without keeping the original.
_REPLACED = (
    *("range", "static_range", "static_assert", "static_print", "reduce", "associative_scan"),
    *("multiple_of", "max_contiguous", "max_constancy"),
)


def wants_interpreter() -> bool:
    """Whether TRITON_INTERPRET is set now."""
    return bool(triton.knobs.runtime.interpret)


def parse_target(name: str) -> Any:
    """Triton's `GPUTarget` for a name such as "cuda:90" or "hip:gfx942"."""
    if match := re.fullmatch(r"cuda:([1-9][0-9]{1,2})", name):
        return GPUTarget("cuda", int(match[1]), 32)
    if match := re.fullmatch(r"hip:(gfx([1-9][0-9]?)[0-9a-f]{2})", name):
        return GPUTarget("hip", match[1], 32 if int(match[2]) >= 10 else 64)
    raise TensmithError(
        "a GPU is named by its compute capability, as in cuda:90, or by its architecture, "
        f"as in hip:gfx942; got {name!r}"
    )


def compile_for(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any], target: str) -> Any:
    """Triton's compiled kernel, specialised to these arguments as a launch would be."""
    gpu = parse_target(target)
    if gpu.backend != "cuda":
        kwargs = {name: x for name, x in kwargs.items() if name not in CUDA_OPTIONS}
    with _compiling([fn, *args, *kwargs.values()]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "TRITON_DEFAULT_FP_FUSION")
        backend = make_backend(gpu)
        kwargs = {"debug": bool(fn.debug), **kwargs}
        bind = create_function_from_signature(fn.signature, fn.params, backend)
        bound, specialisation, rest = bind(*args, **kwargs)
        options, *signature = fn._pack_args(backend, kwargs, bound, specialisation, rest)
        return triton.compile(ASTSource(fn, *signature), target=gpu, options=vars(options))


def interpret(fn: Any, grid: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Does what `fn[grid](*args, **kwargs)` does, in Triton's interpreter."""
    with _interpreting():
        _interpreted(fn).run(*args, grid=grid, warmup=False, **kwargs)


def skip_autotuning() -> None:
    """Makes an autotuned kernel take its first configuration, as nothing can be timed."""
    Autotuner._bench = lambda *args, **kwargs: [0.0] * 3


@contextmanager
def _compiling(roots: Iterable[Any]) -> Iterator[None]:
    """Functions made for the interpreter turn into compilable ones, wherever they are held."""
    with _PATCHING, delaying_forks(), triton.knobs.runtime.scope(), ExitStack() as undo:
        triton.knobs.runtime.interpret = False
        _unpatch_core()
        for fn in _interpreted_functions(roots):
            twin = vars(fn).get("_twin") or JITFunction(fn.fn, **fn.kwargs)
            fn._twin = twin
            name = fn.__name__
            if getattr(tl.standard, name, None) is fn and hasattr(tl.tensor, name):
                _patch(undo, tl.tensor, name, fn)  # for `x.sum()`
            _patch(undo, fn, "__dict__", vars(twin))
            _patch(undo, fn, "__class__", _COMPILABLE)
        yield


def _interpreted_functions(roots: Iterable[Any]) -> list[Any]:
    """The interpreted functions in Triton's own library, and those that the roots may call."""
    library = [x for name, x in list(sys.modules.items()) if name.startswith("triton.language")]
    pending = [*roots, *(x for module in library for x in vars(module).values())]
    found: dict[int, Any] = {}
    for value in pending:  # which grows meanwhile
        if isinstance(value, InterpretedFunction | JITFunction) and id(value) not in found:
            found[id(value)] = value
            code, names = value.fn, value.fn.__code__.co_names
            named = [code.__globals__.get(name) for name in names]
            named += [
                *(code.__defaults__ or ()),
                *(x.cell_contents for x in code.__closure__ or ()),
            ]
            pending += named
            pending += [vars(x).get(name) for x in named if inspect.ismodule(x) for name in names]
    return [fn for fn in found.values() if isinstance(fn, InterpretedFunction)]


def _unpatch_core() -> None:
    """Undoes the patches that Triton's own interpreted launches leave in `tl.core`."""
    for name, value in list(vars(tl.core).items()):
        if inspect.isfunction(value) and "member" in (value.__kwdefaults__ or ()):
            setattr(tl.core, name, (value.__kwdefaults__ or {})["member"])
    for name in _REPLACED:
        setattr(tl.core, name, getattr(tl, name))


@contextmanager
def _interpreting() -> Iterator[None]:
    def call(fn: Any, *args: Any, **kwargs: Any) -> Any:
        return _interpreted(fn).rewrite()(*args, **kwargs)

    def bind(fn: Any, tensor: Any, owner: Any = None) -> Any:
        return fn if tensor is None else functools.partial(fn, tensor)

    with (
        _PATCHING,
        delaying_forks(),
        np.errstate(all="ignore"),
        warnings.catch_warnings(),
        ExitStack() as undo,
    ):
        warnings.filterwarnings("ignore", "All-NaN")
        for space in (tl, tl.core, tl.math, tl.tensor, tl.dtype, tl.core.tensor_descriptor_base):
            undo.callback(_restore, space, dict(vars(space)))
        interpreter._patch_lang(tl.sum.fn)  # once, and not at each call of a helper
        _patch(undo, InterpretedFunction, "__call__", call)
        _patch(undo, JITFunction, "__call__", call)
        _patch(undo, JITFunction, "__get__", bind)
        convert = functools.partial(_convert_float, interpreter._convert_float)
        _patch(undo, interpreter, "_convert_float", convert)
        builder = interpreter.InterpreterBuilder
        _patch(undo, builder, "binary_op", _with_bools(builder.binary_op))
        for name in ("unary_op", "binary_op", "ternary_op", "create_dot"):
            _patch(undo, builder, name, _widening(getattr(builder, name), name != "create_dot"))
        _patch(undo, builder, "cast_impl", _through_float32(builder.cast_impl))
        for name, meaning in _LIBDEVICE.items():
            _patch(undo, libdevice, name, functools.partial(_in_numpy, meaning))
        yield


def _interpreted(fn: Any) -> Any:
    if isinstance(fn, InterpretedFunction):
        return fn
    if "_twin" not in vars(fn):
        fn._twin = InterpretedFunction(fn.fn)
    return fn._twin


def _convert_float(others: Any, x: Array, source: Any, target: Any, rounding: Any) -> Any:
    """Rounds to the nearest bfloat16 as a GPU does, where the interpreter would truncate."""
    if (source, target, rounding) == (tl.float32, tl.bfloat16, None):
        return x.astype(BFLOAT16).view(UINT16)
    if (source, target) == (tl.bfloat16, tl.float32):
        return x.view(BFLOAT16).astype(FLOAT32)
    return others(x, source, target, rounding)


def _with_bools(binary_op: Callable[..., Any]) -> Callable[..., Any]:
    """Types a comparison as bool. The interpreter would broadcast it in its operands' type."""

    def typed(*arguments: Any) -> Any:
        result = binary_op(*arguments)
        is_bool = result.data.dtype == np.bool_
        return interpreter.TensorHandle(result.data, tl.int1) if is_bool else result

    return typed


def _is_bfloat16(x: Any) -> bool:
    return isinstance(x, interpreter.TensorHandle) and x.dtype.scalar == tl.bfloat16


def _widening(operation: Any, narrows: bool) -> Callable[..., Any]:
    """Widens bfloat16 operands, whose bits the interpreter would compute on as integers."""

    def widened(builder: Any, *operands: Any) -> Any:
        wide = (builder.cast_impl(x, tl.float32) if _is_bfloat16(x) else x for x in operands)
        result = operation(builder, *wide)
        is_narrow = narrows and any(map(_is_bfloat16, operands)) and result.data.dtype == FLOAT32
        return builder.cast_impl(result, tl.bfloat16) if is_narrow else result

    return widened


def _through_float32(cast: Any) -> Callable[..., Any]:
    def two_steps(builder: Any, x: Any, target: Any) -> Any:
        types = x.dtype.scalar, target.scalar
        is_far = tl.bfloat16 in types and tl.float32 not in types
        return cast(builder, cast(builder, x, tl.float32) if is_far else x, target)

    return two_steps


def _in_numpy(meaning: Callable[..., Any], *operands: Any) -> Any:
    tensors = tl.broadcast(*operands) if len(operands) == 2 else operands
    data = meaning(*(x.handle.data for x in tensors))
    return tl.tensor(interpreter.TensorHandle(data, tensors[0].dtype), tensors[0].type)


def _patch(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    if hasattr(owner, name):
        undo.callback(setattr, owner, name, getattr(owner, name))
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, value)


def _restore(space: Any, members: Mapping[str, Any]) -> None:
    for name, value in list(vars(space).items()):
        if name not in members:
            delattr(space, name)
        elif value is not members[name]:
            setattr(space, name, members[name])
