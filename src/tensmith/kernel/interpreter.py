"""Runs a program in NumPy, slowly, as the oracle for generated code.

It sees what a sanitizer cannot see inside one arena: an access outside its buffer, a read of
something never written, an element that two tasks write with no atomic to order them, and a symbol
outside its bounds.
"""

import contextlib
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tensmith.core import atomics, functions
from tensmith.core.dtypes import INT64, Array
from tensmith.core.symbolic import Atom, Opaque, Size, Symbol, terms
from tensmith.errors import CompilerBug, TensmithError
from tensmith.kernel import ir

_INDEX_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "//": operator.floordiv,
    "%": operator.mod,
    "min": np.minimum,
    "max": np.maximum,
}
_UNWRITTEN = -1


class _Left(Exception):
    """A loop is left."""


def interpret(
    program: ir.Procedure, inputs: Sequence[Array], dimensions: Mapping[Symbol, int]
) -> list[Array]:
    """The outputs, flat."""
    machine = _Interpreter(dimensions)
    constants = [(x, y.read()) for x, y in program.constants.items()]
    for buffer, array in (*zip(program.inputs, inputs, strict=True), *constants):
        machine.memory[buffer] = array.reshape(-1), np.zeros(array.size, INT64)
    with np.errstate(all="ignore"):
        machine.launch_all([launch for step in program.steps for launch in step])
    if any((machine.cells(buffer)[1] == _UNWRITTEN).any() for buffer in program.outputs):
        raise CompilerBug("part of an output was never written")
    return [machine.cells(buffer)[0] for buffer in program.outputs]


class _Interpreter:
    def __init__(self, dimensions: Mapping[Symbol, int]) -> None:
        self.indices: dict[Atom, Any] = dict(dimensions.items())
        self.registers: dict[ir.Register, Array] = {}
        # For each buffer its elements, and the serial number of the task that wrote each.
        self.memory: dict[ir.Buffer, tuple[Array, Array]] = {}
        self.serial = self.first_serial = 0  # of this task, and of the first of this launch
        self.lanes = 1
        self.may_hold_lock = False  # whether this task has run an atomic

    def launch_all(self, launches: Sequence[ir.Launch]) -> None:
        for launch in launches:
            match launch:
                case ir.Kernel():
                    self._launch(launch)
                case ir.Bind(size, value):
                    self.indices[size] = int(self._load(value, 0))
                case ir.If(flag, then, otherwise):
                    self.launch_all(then if self._load(flag, 0) else otherwise)
                case ir.While(flag, count, limit, body):
                    for turn in itertools.count() if limit is None else range(self._index(limit)):
                        if not self._load(flag, 0):
                            break
                        self.memory[count] = np.array([turn], INT64), np.zeros(1, INT64)
                        self.launch_all(body)

    def _launch(self, kernel: ir.Kernel) -> None:
        self.lanes, self.first_serial = kernel.lanes, self.serial + 1
        for task in range(self._index(kernel.count)):
            follows = task % 3 != 0  # so that both paths run
            if not follows:
                for buffer in kernel.buffers:
                    if buffer.space is ir.Space.SHARED:
                        self.memory.pop(buffer, None)
            self.serial += 1
            self.may_hold_lock = False
            self._bind(kernel.task, task)
            self._bind(kernel.follows, int(follows))
            self._run(kernel.body)

    def cells(self, buffer: ir.Buffer) -> tuple[Array, Array]:
        if buffer not in self.memory:
            size = self._index(buffer.size)
            self.memory[buffer] = np.zeros(size, buffer.dtype), np.full(size, _UNWRITTEN)
        return self.memory[buffer]

    def _run(self, block: ir.Block) -> None:
        for statement in block:
            match statement:
                case ir.Compute(result, "cast", (operand,)):
                    self._set(result, self._get(operand).astype(result.dtype))
                case ir.Compute(result, "bitcast", (operand,)):
                    self._set(result, self._get(operand).view(result.dtype))
                case ir.Compute(result, function, operands):
                    self._set(result, functions.apply(function, list(map(self._get, operands))))
                case ir.Shuffle(result, operands, picks):
                    self._set(result, np.concatenate(list(map(self._get, operands)))[list(picks)])
                case ir.First(result, operand):
                    self._set(result, self._get(operand)[0])
                case ir.FromIndex(result, index):
                    self._set_lanes(result, self._index(index))
                case ir.ToIndex(symbol, value):
                    used = self._lanes_in_use(symbol.expr)
                    self._bind(symbol, self._get(value)[used] if value.vector else self._get(value))
                case ir.Load(result, buffer, offset, _, ir.Register() as mask):
                    chosen, values = self._chosen(offset, mask), np.zeros(self.lanes, result.dtype)
                    values[chosen] = self._load(buffer, offset, chosen)
                    self._set(result, values)
                case ir.Store(buffer, offset, value, _, ir.Register() as mask):
                    chosen = self._chosen(offset, mask)
                    values = np.broadcast_to(self._get(value), self.lanes)
                    self._store(buffer, offset, values[chosen], chosen)
                case ir.Load(result, buffer, offset) if result.dtype != buffer.dtype:
                    count = result.dtype.itemsize // buffer.dtype.itemsize
                    parts = np.stack([self._load(buffer, offset + n) for n in range(count)], -1)
                    self._set_lanes(result, parts.view(result.dtype)[..., 0][()])
                case ir.Load(result, buffer, offset):
                    self._set_lanes(result, self._load(buffer, offset))
                case ir.Store(buffer, offset, value):
                    used = self._lanes_in_use(offset)
                    data = self._get(value)
                    self._store(buffer, offset, data[used] if value.vector else data)
                case ir.Atomic():
                    self._update(statement)
                case ir.Assign(variable, value):
                    self._set(variable, self._get(value))
                case ir.Check(fault, message) if self._get(fault).any():
                    raise TensmithError(message)
                case ir.Break(flag) if self._get(flag):
                    raise _Left
                case ir.For(symbol, start, stop, body):
                    with contextlib.suppress(_Left):
                        for position in range(self._index(start), self._index(stop)):
                            self._bind(symbol, position)
                            self._run(body)
                case ir.When(amount, body) if self._index(amount) > 0:
                    self._run(body)

    def _update(self, atomic: ir.Atomic) -> None:
        buffer, offset = atomic.buffer, atomic.offset
        old = np.array(self._load(buffer, offset)).view(atomic.result.dtype)
        self._set(atomic.result, old)
        if atomic.function != "load":
            self.may_hold_lock = True
            new = atomics.updated(atomic.function, old, *map(self._get, atomic.operands))
            self._store(buffer, offset, new.view(buffer.dtype))

    def _chosen(self, offset: Size, mask: ir.Register) -> Array:
        return np.flatnonzero(self._get(mask)[self._lanes_in_use(offset)])

    def _load(self, buffer: ir.Buffer, offset: Size, lanes: Any = ...) -> Any:
        data, writers = self.cells(buffer)
        where = self._address(offset, len(data), lanes)
        if np.any(writers[where] == _UNWRITTEN):
            raise CompilerBug(f"{buffer}[{offset}] is read before it is written")
        return data[where]

    def _store(self, buffer: ir.Buffer, offset: Size, value: Array, lanes: Any = ...) -> None:
        data, writers = self.cells(buffer)
        where = self._address(offset, len(data), lanes)
        by_others = (writers[where] >= self.first_serial) & (writers[where] != self.serial)
        if buffer.space is ir.Space.GLOBAL and np.any(by_others) and not self.may_hold_lock:
            raise CompilerBug(f"{buffer}[{offset}] is written by two tasks")
        data[where], writers[where] = value, self.serial

    def _address(self, offset: Size, size: int, lanes: Any) -> Any:
        where = np.asarray(self._index(offset))[lanes]
        if np.any(where < 0) or np.any(where >= size):
            raise CompilerBug(f"{offset} is {where}, outside a buffer of {size}")
        return where

    def _bind(self, symbol: Symbol, value: Any) -> None:
        if np.min(value) < symbol.low or np.max(value) > self._index(symbol.ceiling):
            raise CompilerBug(f"{symbol} is {value}, outside its bounds")
        self.indices[symbol] = value

    def _lanes_in_use(self, size: Size) -> slice:
        lane = ir.lane_of(size)
        return slice(self._index(lane.count) if lane else None)

    def _index(self, size: Size) -> Any:
        result: Any = 0
        for monomial, coefficient in terms(size):
            term: Any = coefficient
            for atom in monomial:
                term = term * self._atom(atom)
            result = result + term
        return result

    def _atom(self, atom: Atom) -> Any:
        if isinstance(atom, Opaque):
            return _INDEX_FUNCTIONS[atom.function](self._index(atom.left), self._index(atom.right))
        if isinstance(atom, ir.Lane):
            return np.arange(self._index(atom.count))
        return self.indices[atom]

    def _get(self, register: ir.Register) -> Array:
        if isinstance(register, ir.Immediate):
            return np.asarray(register.value, register.dtype)
        return self.registers[register]

    def _set(self, register: ir.Register, value: Any) -> None:
        self.registers[register] = np.full((self.lanes,) * register.vector, value, register.dtype)

    def _set_lanes(self, register: ir.Register, value: Any) -> None:
        self._set(
            register, np.pad(value, (0, self.lanes - len(value))) if register.vector else value
        )
