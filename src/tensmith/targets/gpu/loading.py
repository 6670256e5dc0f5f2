"""Turns a module's text into Triton functions, and its weights into tensors."""

import hashlib
import linecache
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensmith.core.dtypes import DType, unsigned
from tensmith.core.shapes import inverse
from tensmith.core.symbolic import Dimension, typical
from tensmith.graph.ir import TensorType
from tensmith.graph.ops.launch import UserKernel
from tensmith.targets.gpu.module import GpuModule, HostWeight
from tensmith.targets.gpu.without_gpu import FILE_PREFIX, interpret


def load(module: GpuModule) -> dict[str, Any]:
    """The module's globals: `run`, and each kernel under its name."""
    text = module.source
    file = f"{FILE_PREFIX}{hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    # Triton reads a function's source. An entry without a time is never checked against a file.
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    names: dict[str, Any] = {"__name__": __name__, **_users(module, lambda kernel: kernel)}
    exec(compile(text, file, "exec", dont_inherit=True), names)
    return names


def interpreted_run(module: GpuModule, names: dict[str, Any]) -> Callable[..., list[Tensor]]:
    """`run`, with each launch going to Triton's interpreter."""
    kernels = {launch.kernel: _Interpreted(names[launch.kernel]) for launch in module.launches}
    names = names | kernels | _users(module, _Interpreted)
    run: Callable[..., list[Tensor]] = type(names["run"])(names["run"].__code__, names)
    return run


def _users(module: GpuModule, wrap: Callable[[Any], Any]) -> dict[str, Any]:
    def launch(kernel: UserKernel, grid: Any, arrays: Any, numbers: Any) -> None:
        with kernel.in_triton(arrays, numbers) as (function, args, kwargs):
            wrap(function)[grid](*args, **kwargs)

    return {name: partial(launch, op.kernel) for name, op in module.user_launches.items()}


@dataclass(frozen=True)
class _Interpreted:
    kernel: Any

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return lambda *args, **kwargs: interpret(self.kernel, grid, args, kwargs)


def example_arguments(arguments: Iterable[TensorType | Dimension]) -> list[Tensor | int]:
    """Meta tensors and sizes for `compile_for`, at the sizes the model was traced with."""
    return [
        x.typical
        if isinstance(x, Dimension)
        else torch.empty(list(map(typical, x.shape)), dtype=torch_type(x.dtype), device="meta")
        for x in arguments
    ]


def torch_type(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found


def upload(weight: HostWeight, device: torch.device) -> Tensor:
    array, order = weight
    bits = np.array(array.transpose(order), order="C").view(unsigned(array.dtype))
    tensor = torch.from_numpy(bits).view(torch_type(array.dtype)).to(device)
    return tensor.permute(inverse(order))
