"""A compiled model for a GPU, as data: the text of a Python module, and what its `run` needs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tensmith.core.dtypes import Array
from tensmith.core.origin import Origin
from tensmith.core.symbolic import Dimension
from tensmith.graph import ops
from tensmith.graph.ir import TensorType
from tensmith.runtime.manifest import Step
from tensmith.schedule.layout import Order
from tensmith.schedule.steps import CostFormula

# Launch options for NVIDIA's GPUs, where libdevice would otherwise flush subnormals to zero.
# Triton refuses them for AMD's.
CUDA_OPTIONS = {"enable_reflect_ftz": False}


@dataclass(frozen=True)
class LaunchSite:
    """One place where `run` launches a kernel. Several may share the kernel."""

    step: int
    kernel: str
    arguments: tuple[TensorType | Dimension, ...]
    options: Mapping[str, object]
    origins: Mapping[int, Origin]  # by the number, from 1, of each line that loads or stores


class HostWeight(NamedTuple):
    array: Array
    order: Order  # of its axes in the GPU's memory


@dataclass(frozen=True)
class GpuModule:
    """`run(inputs, weights, sizes, device, lap)` gives the outputs. `lap` follows each step.

    The inputs and the outputs are dense and row-major. If the model can fail, a last output has a
    flag for each of the `failures`.
    """

    source: str
    inputs: tuple[tuple[str, TensorType], ...]
    dimensions: tuple[Dimension, ...]
    weights: tuple[HostWeight, ...]
    failures: tuple[str, ...]
    launches: tuple[LaunchSite, ...]
    user_launches: Mapping[str, ops.Launch]  # by the name that `run` calls each under
    steps: tuple[Step, ...]
    work: tuple[CostFormula, ...]
    is_static: bool  # Every call launches the same work, so a CUDA graph can hold it.
