"""A region as a TFLite network: channels last, and one scale for each tensor."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tensmith.core.dtypes import FLOAT32, INT8, Array, DType
from tensmith.graph.ir import Node
from tensmith.passes.quantised_values import Scale
from tensmith.targets.npu.operations import NO_CLAMP, Operation
from tensmith.targets.npu.resizing import BILINEAR, NEAREST

PRODUCTS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
# All their int8 tensors have one scale.
KEEP_THE_SCALE = (
    *("RESHAPE", "TRANSPOSE", "SLICE", "PAD", "PADV2", "CONCATENATION", "MAXIMUM", "MINIMUM"),
    *("MAX_POOL_2D", "AVERAGE_POOL_2D", NEAREST, BILINEAR),
)
# The scale and the zero point that TFLite prescribes for their results.
FIXED_SCALES = {"LOGISTIC": (1 / 256, -128), "SOFTMAX": (1 / 256, -128), "TANH": (1 / 128, 0)}
# The clamps that an operator can do as well, by TFLite's names.
FUSED_CLAMPS = {NO_CLAMP: "NONE", (0, np.inf): "RELU", (0, 6): "RELU6", (-1, 1): "RELU_N1_TO_1"}


@dataclass(eq=False)
class NpuTensor:
    """A TFLite tensor. Quantising sets its steps and zero point, and converts float data."""

    shape: tuple[int, ...]
    dtype: DType = INT8
    data: Array | None = None
    holds: Node | None = None  # the value in the float graph whose range it must cover
    limits: tuple[float, float] = NO_CLAMP  # which that value cannot pass
    fixed: tuple[float, int] | None = None
    steps: Array = field(default_factory=lambda: np.zeros(0, FLOAT32))  # one, or one per output
    zero_point: int = 0

    @property
    def step(self) -> np.float32:
        step: np.float32 = self.steps[0]
        return step

    @property
    def scale(self) -> Scale:
        return Scale(float(self.step), self.zero_point)

    def quantised(self, value: float) -> int:
        """A number as a quantised value, rounded as TFLite rounds a clamp's bounds."""
        steps = np.float32(value) / self.step
        return int(np.clip(np.trunc(steps + np.copysign(0.5, steps)) + self.zero_point, -128, 127))


@dataclass(frozen=True, eq=False)
class Operator:
    kind: str  # TFLite's name
    inputs: tuple[NpuTensor, ...]
    output: NpuTensor
    options: Mapping[str, Any]  # named as in TFLite's schema
    source: Operation | None

    @property
    def window(self) -> tuple[int, ...]:
        if self.kind in PRODUCTS:
            return self.inputs[1].shape[1:3]
        return self.options["filter_height"], self.options["filter_width"]

    @property
    def stride(self) -> tuple[int, int]:
        return self.options["stride_h"], self.options["stride_w"]

    @property
    def dilation(self) -> tuple[int, int]:
        return self.options.get("dilation_h_factor", 1), self.options.get("dilation_w_factor", 1)

    @property
    def value_range(self) -> tuple[int, int]:
        """The lowest and highest quantised values that its clamp lets through."""
        name = self.options.get("fused_activation_function", self.kind)
        low, high = next((pair for pair, each in FUSED_CLAMPS.items() if each == name), NO_CLAMP)
        return self.output.quantised(low), self.output.quantised(high)

    def setting(self, position: int) -> Any:
        """An input that is a constant, as Python's lists and numbers."""
        data = self.inputs[position].data
        assert data is not None
        return data.tolist()


@dataclass(frozen=True)
class Network:
    inputs: Mapping[Node, NpuTensor]  # These two have PyTorch's order of axes.
    outputs: Mapping[Node, NpuTensor]
    operators: tuple[Operator, ...]

    def tensors(self) -> Iterator[NpuTensor]:
        touched = (x for op in self.operators for x in (*op.inputs, op.output))
        return iter(dict.fromkeys((*self.inputs.values(), *touched)))

    def pruned(self) -> "Network":
        """The network without what no output needs."""
        live, operators = set(self.outputs.values()), list[Operator]()
        for op in reversed(self.operators):
            if op.output in live:
                live.update(op.inputs)
                operators.append(op)
        inputs = {node: x for node, x in self.inputs.items() if x in live}
        return Network(inputs, self.outputs, tuple(reversed(operators)))

    def aliases(self) -> dict[Node, Node]:
        """Maps each output that has the very bytes of an input or earlier output to that one."""
        roots: dict[NpuTensor, NpuTensor] = {}
        for op in self.operators:
            if op.kind == "RESHAPE":
                roots[op.output] = roots.get(op.inputs[0], op.inputs[0])
        first: dict[NpuTensor, Node] = {}
        io = (*self.inputs.items(), *self.outputs.items())
        pairs = ((node, first.setdefault(roots.get(x, x), node)) for node, x in io)
        return {node: same for node, same in pairs if same is not node}


def same_margins(extent: int, reach: int, stride: int) -> tuple[int, int]:
    """What TFLite's padding SAME adds to an axis."""
    total = max(0, (-(-extent // stride) - 1) * stride + reach - extent)
    return total // 2, total - total // 2
