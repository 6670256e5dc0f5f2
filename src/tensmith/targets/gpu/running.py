"""A model for a GPU, loaded and ready to run on flat lists of tensors."""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tensmith.core.forking import fork_safe
from tensmith.core.symbolic import Symbol, evaluate
from tensmith.errors import TensmithError
from tensmith.graph.ops.tiles import TileProgram
from tensmith.runtime.manifest import Step
from tensmith.runtime.observing import Cost, Observer, Workload, observers
from tensmith.targets.gpu.loading import interpreted_run, load, torch_type, upload
from tensmith.targets.gpu.module import GpuModule
from tensmith.targets.gpu.replay import CudaGraph, Stopwatch, StreamUses
from tensmith.targets.gpu.without_gpu import wants_interpreter

_NO_GPU = (
    'the model was compiled with target="cuda", but its tensors are on the CPU. Move the model and '
    "its arguments to a GPU, or set TRITON_INTERPRET=1 to run its kernels in Triton's interpreter"
)
_KEPT_WORKLOADS = 1024
# A caller's CUDA graph has the addresses of their weights, and nothing tells when it is gone.
_IN_CALLERS_GRAPHS: set["GpuExecutable"] = set()


class GpuExecutable:
    """Any number of threads may call one at once, on any streams."""

    def __init__(self, module: GpuModule, device: torch.device, is_frozen: bool = False) -> None:
        self.device, self.names, self.is_frozen = device, load(module), is_frozen
        with torch.inference_mode(False):
            self._weights = [upload(weight, device) for weight in module.weights]
        self._uses = StreamUses(self._weights)
        self.module = replace(module, weights=())  # The host's copies can go.
        self._types = [(torch_type(kind.dtype), len(kind.shape)) for _, kind in module.inputs]
        self._replay: tuple[object, CudaGraph] | None = None
        self._recording = fork_safe(threading.Lock())
        self._workloads: dict[tuple[int, ...], Workload] = {}

    def run(self, tensors: Sequence[Tensor], values: Mapping[Symbol, int]) -> list[Tensor]:
        """One inference, for tensors whose extents these values describe. The outputs are new."""
        if [(x.dtype, x.ndim) for x in tensors] != self._types:
            self._refuse(tensors)
        sizes = tuple(values[dimension] for dimension in self.module.dimensions)
        with torch.no_grad():
            if wants_interpreter():
                outputs = self._launch(interpreted_run(self.module, self.names), tensors, sizes)
            elif is_gpu(self.device):
                with torch.cuda.device(self.device):
                    outputs = self._on_gpu(tensors, sizes)
            else:
                raise TensmithError(_NO_GPU)
        if self.module.failures and 1 in (flags := outputs.pop().tolist()):
            raise TensmithError(self.module.failures[flags.index(1)])
        return outputs

    def _on_gpu(self, tensors: Sequence[Tensor], sizes: tuple[int, ...]) -> list[Tensor]:
        launch = functools.partial(self._launch, self.names["run"], sizes=sizes)
        if torch.cuda.is_current_stream_capturing():
            self._join_callers_graph()
            return launch(tensors)
        self._uses.add(torch.cuda.current_stream())
        for observer in observers[:1]:
            if observer.detail():
                return self._timed(tensors, sizes, observer)
        if not self.module.is_static:
            return launch(tensors)
        # A graph keeps the kernels that the libraries chose under the settings of its capture.
        settings = _library_settings()
        with self._recording:
            if self._replay is None or self._replay[0] != settings:
                self._replay = settings, CudaGraph(launch, [x.to(self.device) for x in tensors])
            replay = self._replay[1]
        return replay(tensors)

    def _join_callers_graph(self) -> None:
        if self.module.failures:
            raise TensmithError(
                "the model checks values that it reads, such as indices, and waits for the "
                "answer, so it cannot be captured in a CUDA graph of yours"
            )
        if not self.is_frozen:
            raise TensmithError(
                "a CUDA graph of yours would miss later writes to the model's weights, for it "
                "reads packed copies: compile with freeze=True, or let the model use its own graph"
            )
        _IN_CALLERS_GRAPHS.add(self)

    def _timed(
        self, tensors: Sequence[Tensor], sizes: tuple[int, ...], observer: Observer
    ) -> list[Tensor]:
        if sizes not in self._workloads:
            self._launch(self.names["run"], tensors, sizes)  # so that no step includes compiling
        workload = self._workloads.get(sizes) or self._add_workload(sizes)
        tensors = [self._dense(x) for x in tensors]
        watch = Stopwatch()
        outputs = self._launch(self.names["run"], tensors, sizes, watch.lap)
        observer.record(watch.timing(workload))
        return outputs

    def _launch(
        self,
        run: Callable[..., list[Tensor]],
        tensors: Sequence[Tensor],
        sizes: tuple[int, ...],
        lap: Callable[[], None] = lambda: None,
    ) -> list[Tensor]:
        with torch.autocast(self.device.type, enabled=False):
            return run([self._dense(x) for x in tensors], self._weights, sizes, self.device, lap)

    def _dense(self, tensor: Tensor) -> Tensor:
        """A tensor at offset 0, as the module's `as_strided` counts from the start of storage."""
        tensor = tensor.detach().to(self.device)
        is_lazy = tensor.is_neg() or tensor.is_conj()
        is_dense = tensor.is_contiguous() and not tensor.storage_offset() and not is_lazy
        return tensor if is_dense else tensor.clone(memory_format=torch.contiguous_format)

    def _add_workload(self, sizes: tuple[int, ...]) -> Workload:
        values: dict[Symbol, int] = dict(zip(self.module.dimensions, sizes, strict=True))
        costs = [Cost(*(evaluate(size, values) for size in work)) for work in self.module.work]
        weights = sum(x.nbytes for x in self._weights)
        name = torch.cuda.get_device_name(self.device)
        if len(self._workloads) >= _KEPT_WORKLOADS:
            self._workloads.clear()
        return self._workloads.setdefault(
            sizes, Workload(self.module.steps, costs, 1, weights, name)
        )

    def _refuse(self, tensors: Sequence[Tensor]) -> None:
        for (name, kind), x, wanted in zip(self.module.inputs, tensors, self._types, strict=True):
            if (x.dtype, x.ndim) != wanted:
                got = f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}"
                raise TensmithError(f"input {name!r}: expected {kind}, got {got}")


def launch_alone(
    program: TileProgram, launch: Callable[[], object], arrays: Sequence[Tensor]
) -> None:
    """Launches a user's kernel outside a model. Its first profiled launch includes compiling."""
    with torch.cuda.device(arrays[0].device):
        listeners = [x for x in observers[:1] if x.detail()]
        if not listeners or torch.cuda.is_current_stream_capturing():
            launch()
            return
        watch = Stopwatch()
        launch()
        watch.lap()
    step = Step(program.name, (program.origin,), 0, 0)
    cost = Cost(0, sum(x.nbytes for x in arrays), 0, 32)
    workload = Workload([step], [cost], 1, 0, torch.cuda.get_device_name(arrays[0].device))
    listeners[0].record(watch.timing(workload))


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def _library_settings() -> tuple[object, ...]:
    """The settings by which eager chooses kernels, and so its rounding and determinism."""
    backends: Any = torch.backends
    cuda, cudnn, matmul = backends.cuda, backends.cudnn, backends.cuda.matmul
    return (
        matmul.fp32_precision,
        matmul.allow_fp16_accumulation,
        matmul.allow_fp16_reduced_precision_reduction,
        matmul.allow_bf16_reduced_precision_reduction,
        cudnn.conv.fp32_precision,
        cudnn.enabled,
        cudnn.deterministic,
        cudnn.benchmark,
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
        cuda.math_sdp_enabled(),
        cuda.fp16_bf16_reduction_math_sdp_allowed(),
        torch.are_deterministic_algorithms_enabled(),
    )
