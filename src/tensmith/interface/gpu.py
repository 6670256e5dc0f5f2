"""Builds a graph for a GPU. Triton is imported only when a model needs it."""

from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from tensmith import offloading
from tensmith.dumping import Dump
from tensmith.errors import TensmithError
from tensmith.extras import require
from tensmith.graph.ir import Graph
from tensmith.options import Options
from tensmith.targets.choice import check_for_gpu

if TYPE_CHECKING:
    from tensmith.targets.gpu.running import GpuExecutable


def options_on(device: torch.device, options: Options) -> Options:
    """Tensors on a GPU choose it, unless another target was named."""
    if device.type != "cpu" and not options.gpu:
        if options.npu or options.target.name != "native":
            name = options.npu.name if options.npu else options.target.name
            raise TensmithError(
                f"the arguments are on {device}, but the target is {name}: "
                "move the model and its arguments to the CPU"
            )
        check_for_gpu(options.recipe.precision, options.recipe.int8_ends)
        options = replace(options, gpu=True)
    if options.gpu:
        require("triton", "gpu", "compiling for a GPU")
    return options


def build_for_gpu(
    graph: Graph, options: Options, dump: Dump, device: torch.device
) -> "GpuExecutable":
    from tensmith.targets.gpu.running import GpuExecutable

    return GpuExecutable(offloading.build(graph, options, dump), device)
