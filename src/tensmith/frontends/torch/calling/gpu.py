"""Builds a graph for a GPU. Triton is imported only when a model needs it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from tensmith.core.extras import require
from tensmith.core.symbolic import typical
from tensmith.errors import TensmithError
from tensmith.graph.ir import Graph
from tensmith.options import Options
from tensmith.runtime import instruments
from tensmith.targets.choice import check_for_gpu
from tensmith.targets.dump import Dump
from tensmith.targets.gpu import pipeline as offloading
from tensmith.targets.gpu.module import GpuModule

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
    graph: Graph, options: Options, dump: Dump, device: torch.device, is_frozen: bool = False
) -> "GpuExecutable":
    from tensmith.targets.gpu.running import GpuExecutable

    module = offloading.build(graph, options, dump)
    if listing := instruments.listing():
        _list_accesses(module, listing, listing.gpu or _name_of(device))
    return GpuExecutable(module, device, is_frozen)


def list_for_gpu(graphs: Sequence[Graph], options: Options) -> None:
    """For a listing that asks what a GPU would do with a model that is built for something else."""
    listing = instruments.listing()
    if listing and listing.gpu and not options.gpu:
        for graph in graphs:
            _list_accesses(offloading.build(graph, options, Dump(None)), listing, listing.gpu)


def _list_accesses(module: GpuModule, listing: instruments.Listing, target: str) -> None:
    from tensmith.targets.gpu.accesses import sites_for, sites_of
    from tensmith.targets.gpu.loading import example_arguments, load
    from tensmith.targets.gpu.without_gpu import compile_for

    kernels = load(module)
    for x in module.launches:
        compiled = compile_for(kernels[x.kernel], example_arguments(x.arguments), x.options, target)
        listing.add([module.steps[x.step].label(x.step)], sites_of(compiled, x.origins))
    for op in module.user_launches.values():
        numbers = list(map(typical, op.numbers))
        with op.kernel.in_triton(example_arguments(op.types), numbers) as launch:
            listing.add([op.program.name], sites_for(*launch, target))


def _name_of(device: torch.device) -> str:
    if device.type == "cpu":
        raise TensmithError("to list a model for a GPU that is not here, add --target cuda:90")
    gpu = torch.cuda.get_device_properties(device)
    return (
        f"hip:{gpu.gcnArchName.partition(':')[0]}"
        if torch.version.hip
        else f"cuda:{gpu.major}{gpu.minor}"
    )
