"""Compiles a program, runs it, and keeps its variables."""

import functools
import os
import sys
import threading
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from tensmith import pipeline
from tensmith.builder import arrays
from tensmith.builder.checks import expect, public
from tensmith.builder.graphs import Ir, Tensor, Variable
from tensmith.builder.linking import RecordedProgram, link, variable_names
from tensmith.builder.records import DeviceToHostStream, HostToDeviceStream, PrintStream, Stream
from tensmith.core import hooks
from tensmith.core.dtypes import Array
from tensmith.core.forking import delaying_forks, fork_safe
from tensmith.core.trees import FORWARD
from tensmith.graph.ir import IllTyped, require
from tensmith.graph.program import Program
from tensmith.options import read_options
from tensmith.runtime.executable import Executable
from tensmith.runtime.manifest import Step
from tensmith.runtime.tsm import write_artifact
from tensmith.targets.target import Compiled

_DEVICES = ("cpu", "ipu_hw", "ipu_model", "reference")


class Session:
    """Runs the program as it was when the session was made, one run at a time."""

    @public
    def __init__(
        self,
        ir: Ir,
        device: str = "cpu",
        *,
        device_desc: str | None = None,
        threads: int | None = None,
    ) -> None:
        self.ir, self._device = expect(ir, Ir, "the program"), device_desc or device
        choices = ", ".join(map(repr, _DEVICES))
        require(
            self._device in _DEVICES, f"the device must be one of {choices}, got {self._device!r}"
        )
        self._options = read_options(threads=threads)
        main, count = ir.main_graph._body(), ir.replication_factor
        variables = [x for x in ir.main_graph._inputs if isinstance(x, Variable)]
        stacked = {
            n: x for n, x in enumerate(variables) if n in main.changed or not x._dealing.is_uniform
        }
        self._recorded = RecordedProgram(
            main,
            tuple(s for s in ir._streams if isinstance(s, HostToDeviceStream)),
            tuple(s for s in ir._streams if isinstance(s, DeviceToHostStream)),
            ir.num_host_transfers,
            count,
            stacked.keys() if count > 1 else (),
        )
        self._stacked = set(stacked.values() if count > 1 else ())
        self._outputs = tuple(s for s in self._recorded.outputs if not isinstance(s, PrintStream))
        streams = (*self._recorded.inputs, *self._outputs)
        self._shapes: dict[Stream, tuple[int, ...]] = {
            s: self._recorded.host_shape(s) for s in streams
        }
        self._values = {x: self._held(x, np.asarray(x._data)) for x in variables}
        self._names = dict(zip(variables, variable_names(main), strict=True))
        self._state = [variables[number] for number in main.changed]
        self._lock = fork_safe(threading.RLock())
        self._program: Program | None = None
        self._native: tuple[Compiled, Executable] | None = None
        if self._device == "reference":
            self._linked()
        else:
            with hooks.around_build():
                self._compiled()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        """There is no device to let go of, so the session stays usable."""

    @property
    def plan(self) -> tuple[Step, ...]:
        """The steps of a run, in launch order."""
        return self._compiled()[0].listing(FORWARD)[0]

    @property
    def source(self) -> str:
        """The generated C."""
        return self._compiled()[0].listing(FORWARD)[1]

    def expected_inputs(self) -> list[HostToDeviceStream]:
        return list(self._recorded.inputs)

    def create_host_outputs(self) -> dict[DeviceToHostStream, Array]:
        """Arrays for `run_with_outputs`."""
        return {s: np.zeros(self._shapes[s], s.dtype.dtype) for s in self._outputs}

    @public
    def run(
        self, inputs: Mapping[HostToDeviceStream, Any] | None = None, downcast_inputs: bool = True
    ) -> dict[DeviceToHostStream, Array]:
        """Runs the main graph once. If that fails, no variable changes."""
        given = self._bind(inputs, self._recorded.inputs, "input", downcast_inputs)
        return dict(zip(self._outputs, self._run(given), strict=True))

    @public
    def run_with_outputs(
        self,
        inputs: Mapping[HostToDeviceStream, Any] | None = None,
        outputs: Mapping[DeviceToHostStream, Array] | None = None,
        downcast_inputs: bool = True,
    ) -> None:
        """Like `run`, but fills the caller's arrays."""
        given = self._bind(inputs, self._recorded.inputs, "input", downcast_inputs)
        targets = self._bind(outputs, self._outputs, "output", False)
        for stream, array in (outputs or {}).items():
            is_fit = (
                isinstance(array, np.ndarray) and array.flags.writeable and array.dtype.isnative
            )
            require(is_fit, f"{stream} needs a NumPy array that can be written to")
        for target, result in zip(targets, self._run(given), strict=True):
            np.copyto(target, result)

    @public
    def get_tensor_data(self, tensor: Tensor) -> Array:
        """A copy of the value of a variable or a constant."""
        expect(tensor, Tensor, "the tensor")
        if tensor._is_constant and tensor._graph.ir is self.ir:
            return np.array(tensor._data)
        variable, count = self._variable(tensor), self._recorded.replicas
        with self._lock:
            held = self._values[variable]
            rows = (
                held if variable in self._stacked else np.broadcast_to(held, (count, *held.shape))
            )
            return variable._dealing.collect(rows)

    def get_tensors_data(self, tensors: Iterable[Tensor]) -> dict[Tensor, Array]:
        with self._lock:
            return {tensor: self.get_tensor_data(tensor) for tensor in tensors}

    def write_variable_data(self, tensor: Tensor, data: Any) -> None:
        """One that the program itself never changes is a weight, and is packed again."""
        self.write_variables_data({tensor: data})

    @public
    def write_variables_data(self, tensors: Mapping[Tensor, Any]) -> None:
        require(isinstance(tensors, Mapping), "expected a dict from variables to arrays")
        new = {
            x: self._held(x, arrays.matching(data, x.dtype.dtype, x.shape_on_host, x, False))
            for x, data in zip(map(self._variable, tensors), tensors.values(), strict=True)
        }
        with self._lock, delaying_forks():
            self._values |= new
            weights = self._linked().weights
            changed = [weights[self._names[x]] for x in new if x not in self._state]
            if changed:
                repacked = self._native[0].repacked(changed) if self._native else None
                self._native = (repacked, repacked.load(FORWARD)) if repacked else None
                self._program = self._program if repacked else None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a `.tsm` file, which takes and gives the streams by name."""
        with self._lock:
            write_artifact(self._compiled()[0].artifact(), path)

    def _variable(self, tensor: Tensor) -> Variable:
        expect(tensor, Tensor, "the variable")
        require(tensor in self._values, f"{tensor} is not a variable of this session's program")
        return expect(tensor, Variable, "the variable")

    def _held(self, variable: Variable, data: Array) -> Array:
        """A copy, for runs update the state in place."""
        if variable in self._stacked:
            return variable._dealing.deal(data, self._recorded.replicas)
        return np.array(data.reshape(variable.shape), order="C")

    def _bind(
        self, given: Any, streams: tuple[Stream, ...], role: str, may_downcast: bool
    ) -> list[Array]:
        given = {} if given is None else given
        require(isinstance(given, Mapping), f"the {role}s must be a dict from streams to arrays")
        if extra := [key for key in given if not isinstance(key, Stream) or key not in streams]:
            raise IllTyped(f"{extra[0]!r} is not an {role} stream of this session's program")
        if missing := [stream for stream in streams if stream not in given]:
            raise IllTyped(f"there is no array for {', '.join(map(repr, missing))}")
        return [
            arrays.matching(given[s], s.dtype.dtype, self._shapes[s], s, may_downcast)
            for s in streams
        ]

    def _run(self, inputs: list[Array]) -> list[Array]:
        streams, results = self._recorded.outputs, self._compute(inputs)
        given, counts = dict(zip(streams, results, strict=False)), iter(results[len(streams) :])
        for stream in (x for x in streams if isinstance(x, PrintStream)):
            made = next(counts)
            table = given[stream].reshape(self._recorded.capacity(stream), len(made), *stream.shape)
            for turn, replica in np.ndindex(table.shape[:2]):
                if turn < made[replica]:
                    print(f"{stream.name}: {table[turn, replica]}", file=sys.stderr)
        return [given[stream] for stream in self._outputs]

    def _compute(self, inputs: list[Array]) -> list[Array]:
        with self._lock:
            state = [self._values[tensor] for tensor in self._state]
            if self._device != "reference":
                return self._compiled()[1].run(inputs, state)
            results, after = self._linked().entries[FORWARD].interpret([*inputs, *state])
            self._values |= dict(zip(self._state, after[len(inputs) :], strict=True))
            return [np.array(x, order="C") for x in results]

    def _linked(self) -> Program:
        readers = [functools.partial(self._values.__getitem__, x) for x in self._values]
        self._program = self._program or link(self._recorded, readers)
        return self._program

    def _compiled(self) -> tuple[Compiled, Executable]:
        with self._lock:
            if self._native is None:
                with delaying_forks():
                    compiled = pipeline.compile(self._linked(), self._options)
                self._native = compiled, compiled.load(FORWARD)
            return self._native
