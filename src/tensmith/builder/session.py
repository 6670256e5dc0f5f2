"""Compiles a program, runs it, and keeps its variables."""

import functools
import os
import threading
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from tensmith import pipeline
from tensmith.builder import arrays
from tensmith.builder.checks import expect, public
from tensmith.builder.graphs import Ir, Tensor
from tensmith.builder.linking import RecordedProgram, link
from tensmith.builder.records import DeviceToHostStream, HostToDeviceStream, Stream
from tensmith.core import hooks
from tensmith.core.dtypes import Array
from tensmith.core.forking import delaying_forks, fork_safe
from tensmith.graph.interpreter import interpret
from tensmith.graph.ir import Graph, IllTyped, require
from tensmith.graph.program import FORWARD, Program
from tensmith.options import read_options
from tensmith.runtime.artifact import write_artifact
from tensmith.runtime.executable import Executable
from tensmith.runtime.manifest import Step
from tensmith.targets.target import Compiled

_DEVICES = ("cpu", "ipu_model", "reference")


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
        self._program = RecordedProgram(
            ir.main_graph._body(),
            tuple(s for s in ir._streams if isinstance(s, HostToDeviceStream)),
            tuple(s for s in ir._streams if isinstance(s, DeviceToHostStream)),
            ir.num_host_transfers,
        )
        streams = (*self._program.inputs, *self._program.outputs)
        self._shapes: dict[Stream, tuple[int, ...]] = {
            s: self._program.host_shape(s) for s in streams
        }
        variables = ir.main_graph._inputs
        self._values = {tensor: tensor._data for tensor in variables if tensor._data is not None}
        self._state = [variables[number] for number in self._program.main.changed]
        self._lock = fork_safe(threading.RLock())
        self._graph: Graph | None = None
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
        return self._compiled()[0].steps(FORWARD)

    @property
    def source(self) -> str:
        """The generated C."""
        return self._compiled()[0].source(FORWARD)

    def expected_inputs(self) -> list[HostToDeviceStream]:
        return list(self._program.inputs)

    def create_host_outputs(self) -> dict[DeviceToHostStream, Array]:
        """Arrays for `run_with_outputs`."""
        return {s: np.zeros(self._shapes[s], s.dtype.dtype) for s in self._program.outputs}

    @public
    def run(
        self, inputs: Mapping[HostToDeviceStream, Any] | None = None, downcast_inputs: bool = False
    ) -> dict[DeviceToHostStream, Array]:
        """Runs the main graph once. If that fails, no variable changes."""
        given = self._bind(inputs, self._program.inputs, "input", downcast_inputs)
        return dict(zip(self._program.outputs, self._run(given), strict=True))

    @public
    def run_with_outputs(
        self,
        inputs: Mapping[HostToDeviceStream, Any] | None = None,
        outputs: Mapping[DeviceToHostStream, Array] | None = None,
        downcast_inputs: bool = False,
    ) -> None:
        """Like `run`, but fills the caller's arrays."""
        given = self._bind(inputs, self._program.inputs, "input", downcast_inputs)
        targets = self._bind(outputs, self._program.outputs, "output", False)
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
        with self._lock:
            return np.array(self._values[self._variable(tensor)])

    def get_tensors_data(self, tensors: Iterable[Tensor]) -> dict[Tensor, Array]:
        with self._lock:
            return {tensor: self.get_tensor_data(tensor) for tensor in tensors}

    def write_variable_data(self, tensor: Tensor, data: Any) -> None:
        """The next run packs the weights again, if the program itself never changes this one."""
        self.write_variables_data({tensor: data})

    @public
    def write_variables_data(self, tensors: Mapping[Tensor, Any]) -> None:
        require(isinstance(tensors, Mapping), "expected a dict from variables to arrays")
        new = {
            self._variable(x): arrays.matching(data, x.dtype.dtype, x.shape, x, False).copy()
            for x, data in tensors.items()
        }
        with self._lock, delaying_forks():
            self._values |= new
            if not new.keys() <= set(self._state):
                self._graph = self._native = None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a `.tsm` file, which takes and gives the streams by name."""
        with self._lock:
            artifact = self._compiled()[0].artifact()
        write_artifact(artifact, path)

    def _variable(self, tensor: Tensor) -> Tensor:
        expect(tensor, Tensor, "the variable")
        require(tensor in self._values, f"{tensor} is not a variable of this session's program")
        return tensor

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
        with self._lock:
            inputs = [*inputs, *(self._values[tensor] for tensor in self._state)]
            if self._device == "reference":
                results = [np.array(x, order="C") for x in interpret(self._linked(), inputs)]
            else:
                results = self._compiled()[1].run(inputs)
            count = len(self._program.outputs)
            self._values |= dict(zip(self._state, results[count:], strict=True))
        return results[:count]

    def _linked(self) -> Graph:
        self._graph = self._graph or link(self._program, list(self._values.values())).graph
        return self._graph

    def _compiled(self) -> tuple[Compiled, Executable]:
        with self._lock:
            if self._native is None:
                with delaying_forks():
                    entry = link(self._program, list(self._values.values()))
                    readers = (functools.partial(self._values.__getitem__, x) for x in self._state)
                    program = Program(
                        {FORWARD: entry}, dict(zip(entry.state, readers, strict=True))
                    )
                    compiled = pipeline.compile(program, self._options)
                self._native = compiled, compiled.load(FORWARD)
            return self._native
