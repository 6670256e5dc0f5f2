"""Chooses the GPU target for tensors that are on one, and lists its kernels' memory accesses."""

from dataclasses import replace

import torch

from tensmith.core.symbolic import typical
from tensmith.errors import TensmithError
from tensmith.options import Options
from tensmith.runtime import instruments
from tensmith.targets.dump import Dump
from tensmith.targets.gpu.module import GpuModule
from tensmith.targets.gpu.pipeline import GpuCompiled, GpuTarget
from tensmith.targets.target import Compiled


def options_on(device: torch.device, options: Options) -> Options:
    """Tensors on a GPU choose it, unless another target was named."""
    if not isinstance(options.target, GpuTarget):
        if device.type == "cpu":
            return options
        if options.target.name != "native":
            raise TensmithError(
                f"the arguments are on {device}, but the target is {options.target.name}: "
                "move the model and its arguments to the CPU"
            )
    return replace(options, target=GpuTarget(device, options.freeze))


def list_for_gpu(compiled: Compiled) -> None:
    """A listing may also ask what a GPU would do with a model that is built for something else."""
    listing = instruments.listing()
    if listing and isinstance(compiled, GpuCompiled):
        for module in compiled.modules.values():
            _list_accesses(module, listing, listing.gpu or _name_of(compiled.target.device))
    elif listing and listing.gpu:
        for entry in compiled.program.entries.values():
            GpuTarget().check_entry(entry)
        list_for_gpu(GpuTarget().compile(compiled.program, compiled.recipe, Dump(None)))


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
