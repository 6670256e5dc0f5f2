"""Runs a static model as one CUDA graph, and times a model's steps on the device."""

import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensmith.core.forking import fork_safe
from tensmith.runtime.observing import Timing, Workload

_CAPTURING = fork_safe(threading.Lock())  # PyTorch allows one capture at a time.


class CudaGraph:
    """A captured CUDA graph. Its addresses are fixed, so calls lock it and copy in and out."""

    def __init__(
        self, run: Callable[[Sequence[Tensor]], list[Tensor]], examples: Sequence[Tensor]
    ) -> None:
        cuda: Any = torch.cuda
        self._lock = fork_safe(threading.Lock())
        self._graph = cuda.CUDAGraph()
        self._free = cuda.Event()
        # Tensors made in inference mode could not be written outside it.
        with _CAPTURING, torch.inference_mode(False), torch.no_grad():
            self._inputs = [x.clone(memory_format=torch.contiguous_format) for x in examples]
            caller, side = cuda.current_stream(), cuda.Stream()
            side.wait_stream(caller)
            with cuda.stream(side):
                run(self._inputs)  # Compiling kernels and setting up libraries cannot be captured.
            # Other threads may go on using the GPU meanwhile.
            capture = cuda.graph(self._graph, stream=side, capture_error_mode="thread_local")
            with _own_blas_workspace(), capture:
                self._outputs = run(self._inputs)
            self._free.record(side)
        self._uses = StreamUses(self._inputs)

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        with self._lock:
            stream = torch.cuda.current_stream()
            stream.wait_event(self._free)  # The last call may still be running, on another stream.
            self._uses.add(stream)
            try:
                for buffer, tensor in zip(self._inputs, tensors, strict=True):
                    buffer.copy_(tensor)
                self._graph.replay()
                return [output.clone() for output in self._outputs]
            finally:
                self._free.record(stream)


@contextmanager
def _own_blas_workspace() -> Iterator[None]:
    """Has a capture take cuBLAS's workspace from the graph's own pool.

    PyTorch caches one for each stream, and frees it whenever it likes. Clearing that cache before
    keeps the warm-up's out of the graph, and clearing it after keeps the graph's from other work.
    """
    clear = getattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: None)  # not in a CPU build
    clear()
    try:
        yield
    finally:
        clear()


class StreamUses:
    """Keeps PyTorch from reusing these tensors' memory while a stream may still be reading it.

    Its allocator knows only of the stream that a tensor was made on, unless it is told of others.
    """

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = [x for x in tensors if x.is_cuda]
        self._streams: set[torch.cuda.Stream] = set()

    def add(self, stream: torch.cuda.Stream) -> None:
        if stream not in self._streams:
            for tensor in self._tensors:
                tensor.record_stream(stream)
            self._streams.add(stream)


class Stopwatch:
    """Times laps on the current stream with CUDA events, starting when it is made."""

    def __init__(self) -> None:
        self._start = time.clock_gettime_ns(time.CLOCK_MONOTONIC)
        self._events: list[Any] = []
        self.lap()

    def lap(self) -> None:
        cuda: Any = torch.cuda
        self._events.append(cuda.Event(enable_timing=True))
        self._events[-1].record()

    def timing(self, workload: Workload) -> Timing:
        """The time of each step, one for each lap. It waits for the last."""
        self._events[-1].synchronize()
        laps = [round(1e6 * a.elapsed_time(b)) for a, b in itertools.pairwise(self._events)]
        return Timing(workload, np.array(laps, np.int64), self._start)
