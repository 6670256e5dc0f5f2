"""Finds the Python state that a model's code can reach, while that code is traced.

As each function starts, its bytecode tells which globals and attribute names it uses. Following
those from the model gives every place that the function may read or write, before it has done so.
"""

import array
import contextvars
import dis
import functools
import gc
import itertools
import os
import pickle
import random
import signal
import sys
import threading
import time
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import Field, dataclass
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor, nn

from tensmith.frontends.torch import internals
from tensmith.frontends.torch.changes import places
from tensmith.frontends.torch.changes.places import MISSING, Contents, Namespace, Place, Write

# Their state is no part of a model. Code that they call, such as a hook, still is.
_MACHINERY = ("torch", "tensmith", "numpy", "sympy", "builtins", "sys", "abc", "typing", "enum")
_LAYERS = ("torch.nn.", "torch.ao.", "torch.distributions.")
# Neither is anything that runs inside these.
_SILENT = ("importlib", "_frozen_importlib", "logging", "warnings", "inspect", "re", "threading")
_BY_ANY_NAME = frozenset(("getattr", "hasattr", "vars", "__dict__", "attrgetter", "setattr"))
_BY_STRING = frozenset(("__import__", "import_module"))
_BY_IDENTITY = frozenset(("id", "is_", "is_not", "is_set_to"))
_FIXED_OPERANDS = ("LOAD_CONST", "LOAD_GLOBAL")
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8

# A dataclass's fields and their types count as fixed: libraries have thousands of them.
_STATELESS = (*places.SCALARS, Field, types.UnionType)
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
# With these, code may rewind a generator, or draw from a new one.
_UNSEEN_DRAWS = (
    *("setstate", "set_state", "bit_generator", "default_rng"),
    *("Generator", "Random", "RandomState", "SystemRandom"),
)
_CLOCKS = ("time", "monotonic", "perf_counter", "process_time")
_UNREPEATABLE = (os.urandom, *(getattr(time, x + y) for x in _CLOCKS for y in ("", "_ns")))
_FUNCTION_FIELDS = ("__code__", "__defaults__", "__kwdefaults__")
_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


@dataclass(frozen=True)
class _Uses:
    """The names that one function uses, with the functions that it defines."""

    names: frozenset[str]  # of attributes. A string may be one too.
    globals: frozenset[str]
    imports: frozenset[str]
    takes_any_name: bool
    tests_identity: bool  # of two values, neither of which is a constant such as None


@functools.lru_cache(4096)
def _uses(code: CodeType) -> _Uses:
    names, globals_, imports = set[str](), set[str](), set[str]()
    codes, compares = [code], False
    for inner in codes:
        codes += [x for x in inner.co_consts if isinstance(x, CodeType)]
        constants = (y for x in inner.co_consts for y in (x if type(x) is tuple else [x]))
        names.update(x for x in constants if isinstance(x, str) and x.isidentifier())
        for earlier, step in itertools.pairwise(dis.get_instructions(inner)):
            compares |= step.opname == "IS_OP" and earlier.opname not in _FIXED_OPERANDS
            if step.opcode in dis.hasname:
                is_global, is_import = step.opname.endswith("GLOBAL"), step.opname == "IMPORT_NAME"
                (globals_ if is_global else imports if is_import else names).add(step.argval)
    imports |= set() if _BY_STRING.isdisjoint(names | globals_) else names
    takes_any_name = not _BY_ANY_NAME.isdisjoint(names | globals_)
    compares |= not _BY_IDENTITY.isdisjoint(names | globals_)
    used = frozenset(names), frozenset(globals_), frozenset(imports)
    return _Uses(*used, takes_any_name, compares)


@functools.cache
def is_model_code(module: str) -> bool:
    package = module.partition(".")[0]
    return f"{module}.".startswith(_LAYERS) or package not in (*_MACHINERY, *_SILENT)


def _is_extension(module: object) -> bool:
    return type(module) is str and is_model_code(module) and module not in sys.stdlib_module_names


def is_unrepeatable(value: object) -> bool:
    """Whether using it twice gives two results, as with a random generator or a clock."""
    kind = type(value)
    if kind in (types.MethodType, types.BuiltinMethodType):
        owner = value.__self__  # type: ignore[attr-defined]
        return any(value is x for x in _UNREPEATABLE) or is_unrepeatable(owner)
    is_native_iterator = kind.__module__ in ("builtins", "itertools") and hasattr(kind, "__next__")
    return is_native_iterator or issubclass(kind, _GENERATORS)


def _state_of(source: object) -> bytes | None:
    generator = getattr(source, "__self__", source)
    return pickle.dumps(generator) if type(generator) in _GENERATORS else None


class Reach:
    def __init__(self, model: object) -> None:
        self.places: list[Place] = []
        self.by_target: dict[int, Place] = {}  # of the containers and namespaces among them
        self.modules: list[nn.Module] = []
        self.caches: list[Any] = []  # of `functools.lru_cache`
        self.objects: dict[int, object] = {}  # all that were met, by id
        self.names = set(internals.REGISTRIES)
        self.entered: set[CodeType] = set()
        self.extensions: set[str] = set()  # the modules of the native functions that were called
        self.reseeds = False  # one of PyTorch's generators, which a trace does not record
        self._waiting = defaultdict[str, list[tuple[object, str]]](list)  # until a name is used
        self._idle = defaultdict[CodeType, list[FunctionType]](list)  # until the code starts
        self._sources: list[tuple[object, bytes | None]] = []  # each with its state when met
        self._queue: list[tuple[object, str]] = []
        self._opened: set[tuple[CodeType, int]] = set()
        self._silenced_by: object = None
        self._handlers: set[CodeType | None] = set()
        self._assumes_calls = False
        self._add(places.Setting(torch.get_default_dtype, torch.set_default_dtype, "default dtype"))
        self._follow([(model, getattr(model, "__name__", "the model"))])

    @property
    def tests_identity(self) -> bool:
        return any(_uses(code).tests_identity for code in self.entered)

    @property
    def may_have_drawn(self) -> bool:
        """From something unrepeatable. A generator whose state has stayed was only named."""
        is_unseen = any(map(self.uses, _UNSEEN_DRAWS))
        return any(is_unseen or not old or old != _state_of(x) for x, old in self._sources)

    def uses(self, name: str) -> bool:
        """Whether the code that has run names this attribute or global."""
        return name in self.names or any(name in _uses(code).globals for code in self.entered)

    @contextmanager
    def recording(self) -> Iterator[None]:
        # Finalisers and signal handlers run in the midst of the model's code, and are none of it.
        handlers = map(signal.getsignal, signal.valid_signals())
        self._handlers = {getattr(handler, "__code__", None) for handler in handlers}
        with _without_collector(), _profiled_by(self._see):
            yield

    def read(self) -> dict[Place, Contents]:
        return {place: place.read() for place in self.places}

    def reread(self) -> None:
        """Takes what each place holds now for what it held before."""
        for place in self.places:
            place.before = place.read()

    def writes(self, readings: Mapping[Place, Contents]) -> list[Write]:
        """The writes since these readings or, for a place not among them, since its own."""
        writes = []
        for place in self.places:
            before, now = readings.get(place, place.before), place.read()
            for key in place.keys(before, now):
                old, new = before.get(key, MISSING), now.get(key, MISSING)
                if old is not new and not (old is MISSING and _is_import(place, new)):
                    writes.append(Write(place, key, old, new))
        return writes

    def restore(self, readings: Mapping[Place, Contents] | None = None) -> None:
        places.apply(write.inverse() for write in self.writes(readings or {}))

    def slots_of(self, is_wanted: Callable[[Any], bool]) -> list[tuple[Place, Any]]:
        """The entries that the model's code may use, and whose values are wanted."""
        pairs = ((place, key) for place in self.places for key in place.keys(place.before))
        return [(place, key) for place, key in pairs if is_wanted(place.before[key])]

    @contextmanager
    def preserved(self) -> Iterator[None]:
        readings = self.read()
        try:
            yield
        finally:
            self.restore(readings)

    def follow_new_values(self) -> None:
        """Follows the values that have been stored since their places were read."""
        self.reread()
        self._follow(x for place in self.places for x in _named_values(place))

    def _see(self, frame: FrameType, event: str, callee: Any) -> None:
        if self._silenced_by is not None:
            if frame is self._silenced_by[0] and event in self._silenced_by[1]:  # type: ignore[index]
                self._silenced_by = None
        elif event == "call":
            self._see_call(frame)
        elif event == "c_call" and callee is print:
            self._silenced_by = frame, ("c_return", "c_exception")
        elif event == "c_call" and type(getattr(callee, "__self__", None)) is Generator:
            self.reseeds |= getattr(callee, "__name__", "") in ("manual_seed", "seed", "set_state")
        elif event == "c_call" and _is_extension(module := getattr(callee, "__module__", None)):
            self.extensions.add(str(module))

    def _see_call(self, frame: FrameType) -> None:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        package = module.partition(".")[0]
        if is_dynamo := internals.traces_with_dynamo(module, code.co_name):
            # Dynamo reads the branches of `torch.cond` and its like, so they never start.
            self._assumes_calls = True
            self._follow([])
        if package in _SILENT or is_dynamo or code in self._handlers:
            self._silenced_by = frame, ("return",)
            return
        is_library = package in sys.stdlib_module_names
        caller = frame.f_back and frame.f_back.f_code
        if is_library and caller not in self.entered and code not in self._idle:
            return  # on behalf of the machinery
        if is_model_code(module):
            if code not in self.entered:
                self._enter(code, frame.f_globals)
                self._follow([])
            if _uses(code).takes_any_name and module != nn.Module.__module__:
                self._open(frame)

    def _enter(self, code: CodeType, scope: Contents) -> None:
        self.entered.add(code)
        for function in self._idle.pop(code, ()):
            self._visit_function(function)
        uses = _uses(code)
        self._name(uses.names)
        space = self.by_target.get(id(scope)) or self._add(Namespace(scope, "", ()))
        if isinstance(space, Namespace):
            space.globals |= uses.globals
            self._queue += [(space.before[x], x) for x in uses.globals if x in space.before]
        packages = [name.partition(".")[0] for name in uses.imports]
        self._queue += [(sys.modules.get(name), name) for name in (*uses.imports, *packages)]

    def _open(self, frame: FrameType) -> None:
        """Marks every attribute as used, of the objects that this function has at hand."""
        code, uses = frame.f_code, _uses(frame.f_code)
        at_hand: list[Any] = [*frame.f_locals.values(), *map(frame.f_globals.get, uses.globals)]
        for value in at_hand:
            if (code, id(value)) in self._opened or isinstance(value, type | ModuleType):
                continue
            self._opened.add((code, id(value)))
            space = self.by_target.get(id(value if type(value) is dict else _own_dict(value)))
            if type(space) is Namespace and not space.globals:
                space.is_open = True
                self._follow(_named_values(space))
                children = space.before.get(internals.REGISTRIES[-1], {})
                at_hand += [
                    x for name in uses.names for x in (space.before.get(name), children.get(name))
                ]
            elif type(value) in (list, tuple, dict):
                at_hand += value.values() if isinstance(value, dict) else value

    def _name(self, names: Iterable[str]) -> None:
        for name in names:
            self.names.add(name)
            self._queue += self._waiting.pop(name, ())

    def _follow(self, values: Iterable[tuple[object, str]]) -> None:
        self._queue += values
        while self._queue or (self._assumes_calls and self._idle):
            if not self._queue:
                function = next(iter(self._idle.values()))[0]
                self._enter(function.__code__, function.__globals__)
                continue
            value, label = self._queue.pop()
            if type(value) is str:
                self._name([value])
            elif id(value) not in self.objects and not issubclass(type(value), _STATELESS):
                self.objects[id(value)] = value
                if not is_unrepeatable(value):
                    self._visit(value, label)
                else:
                    self._sources.append((value, _state_of(value)))

    def _visit(self, value: Any, label: str) -> None:
        kind = type(value)  # `isinstance` would ask a proxy for its class.
        if kind is FunctionType:
            return self._visit_function(value)
        if issubclass(kind, ModuleType):
            return self._visit_module(value)
        if issubclass(kind, type):
            return self._visit_class(value)
        self._queue += [(getattr(value, name), label) for name in _WRAPPERS.get(kind, ())]
        if issubclass(kind, tuple | frozenset):
            self._queue += [(item, label) for item in value]
        elif issubclass(kind, dict) and id(value) not in self.by_target:
            self._add(places.Table(value, label))
        elif issubclass(kind, list | deque | set):
            self._add((places.SetItems if issubclass(kind, set) else places.Items)(value, label))
        elif issubclass(kind, np.ndarray | bytearray | array.array):
            self._add(places.Elements(value, label))
        elif kind is types.CellType:
            self._add(places.Fields(value, label, _fields(kind, ["cell_contents"])))
        elif kind is types.MappingProxyType:
            self._queue += [(table, label) for table in gc.get_referents(value)]
        elif kind is weakref.ref:
            self._queue.append((value(), label))
        elif kind is contextvars.ContextVar:
            self._add(places.context_variable(value))
        elif issubclass(kind, threading.local):
            self._add(places.ThreadLocal(value, label, self.names))
            return self._visit_class(kind)
        return self._visit_instance(value)

    def _visit_instance(self, value: Any) -> None:
        kind, own = type(value), _own_dict(value)
        if hasattr(kind, "cache_clear") and hasattr(kind, "cache_info"):
            self.caches.append(value)
        classes = [x for x in kind.__mro__ if is_model_code(str(x.__module__))]
        if not classes and not issubclass(kind, Tensor):
            wrapped = (own or {}).get("__wrapped__")
            if type(wrapped) is FunctionType and is_model_code(wrapped.__module__):
                self._enter(wrapped.__code__, wrapped.__globals__)  # A kernel never starts.
            self._queue.append((wrapped, ""))
            return
        if issubclass(kind, nn.Module):
            self.modules.append(value)
        if own is not None and id(own) not in self.by_target:
            self.objects[id(own)] = own
            self._add(Namespace(own, kind.__name__, self.names))
        if not issubclass(kind, (Tensor, *places.CONTAINERS)):
            slots = [name for x in classes for name in _slots(x)]
            fields = _fields(kind, ["__class__", "__dict__", *slots])
            self._add(places.Fields(value, kind.__name__, fields))
        self._queue += [(x, "") for x in classes]

    def _visit_function(self, function: FunctionType) -> None:
        code, label = function.__code__, function.__qualname__
        if not is_model_code(str(function.__globals__.get("__name__"))):
            self._queue.append((vars(function).get("__wrapped__"), label))
            return
        if vars(function) and id(vars(function)) not in self.by_target:
            self._add(Namespace(vars(function), label, self.names))
        if code in self.entered:
            self._add(places.Fields(function, label, _fields(FunctionType, _FUNCTION_FIELDS)))
            self._queue += zip(function.__closure__ or (), code.co_freevars, strict=True)
        else:
            self._idle[code].append(function)

    def _visit_module(self, module: ModuleType) -> None:
        own = _own_dict(module) or {}
        name = str(own.get("__name__"))
        if is_model_code(name) or name in ("torch", "numpy", "numpy.random"):
            space = self.by_target.get(id(own)) or self._add(Namespace(own, "", ()))
            if isinstance(space, Namespace):
                space.names, space.label = self.names, name
                self._await_names(space)

    def _visit_class(self, kind: type) -> None:
        is_mutable = kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
        if is_mutable and is_model_code(str(kind.__module__)):
            (table,) = gc.get_referents(vars(kind))
            self._add(places.ClassNamespace(kind, table, self.names))
        self._queue += [(base, "") for base in kind.__bases__]

    def _add(self, place: Place) -> Place:
        self.places.append(place)
        if not isinstance(place, places.Fields):
            self.by_target[id(place.target)] = place
        if isinstance(place, Namespace):
            self._await_names(place)
        elif not isinstance(place, places.Elements):
            self._queue += _named_values(place)
        return place

    def _await_names(self, space: Namespace) -> None:
        for key, value in space.before.items() if space.names else ():
            if isinstance(key, str):
                pending = self._queue if space.is_named(key) else self._waiting[key]
                pending.append((value, space.name(key)))


def _named_values(place: Place) -> list[tuple[object, str]]:
    keys = place.keys(place.before)
    return [(place.before[key], place.name(key)) for key in keys]


def _is_import(place: Place, value: object) -> bool:
    """Whether a new entry is one that a package defines when it is first asked for."""
    is_package = isinstance(place, Namespace) and "__path__" in place.before
    return is_package and isinstance(value, ModuleType | type | FunctionType)


def _own_dict(value: object) -> Contents | None:
    try:
        own = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None
    return own if isinstance(own, dict) else None


def _slots(kind: type) -> list[str]:
    """A class's `__slots__`. Not a C struct's members, which may be read-only or fresh."""
    members = (k for k, v in vars(kind).items() if type(v) is types.MemberDescriptorType)
    return [x for x in members if not x.startswith("__")] if "__slots__" in vars(kind) else []


def _fields(kind: type, names: Iterable[str]) -> dict[str, Any]:
    """The descriptors that CPython itself provides for these names."""
    native = (types.MemberDescriptorType, types.GetSetDescriptorType)
    pairs = itertools.product(names, reversed(kind.__mro__))
    return {name: vars(x)[name] for name, x in pairs if isinstance(vars(x).get(name), native)}


@contextmanager
def _without_collector() -> Iterator[None]:
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextmanager
def _profiled_by(function: Callable[[FrameType, str, Any], None] | None) -> Iterator[None]:
    previous: Any = sys.getprofile()
    sys.setprofile(function)
    try:
        yield
    finally:
        if callable(previous) or previous is None:
            sys.setprofile(previous)
        else:  # cProfile's, which is no function
            previous.enable()


def unrecorded() -> Any:
    """Stops recording inside an operator, where the tracer makes thousands of calls."""
    return _profiled_by(None)
