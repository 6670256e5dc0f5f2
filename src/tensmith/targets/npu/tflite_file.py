"""Writes a quantised network as a `.tflite` file."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import flatbuffers
import numpy as np
import tflite

from tensmith.core.dtypes import FLOAT32, INT32, INT64, Array
from tensmith.targets.npu.network import Network, NpuTensor, Operator
from tensmith.targets.npu.resizing import BILINEAR, NEAREST

# For each operator: its table of options, and the first version that does all that we ask of it.
_SCHEMA = {
    "CONV_2D": ("Conv2D", 3),
    "DEPTHWISE_CONV_2D": ("DepthwiseConv2D", 3),
    "FULLY_CONNECTED": ("FullyConnected", 4),
    "MAX_POOL_2D": ("Pool2D", 2),
    "AVERAGE_POOL_2D": ("Pool2D", 2),
    "ADD": ("Add", 2),
    "SUB": ("Sub", 2),
    "MUL": ("Mul", 2),
    "MAXIMUM": ("MaximumMinimum", 2),
    "MINIMUM": ("MaximumMinimum", 2),
    "MEAN": ("Reducer", 2),
    "SOFTMAX": ("Softmax", 2),
    NEAREST: ("ResizeNearestNeighbor", 3),
    BILINEAR: ("ResizeBilinear", 3),
    "RESHAPE": (None, 1),
    "TRANSPOSE": ("Transpose", 2),
    "SLICE": ("Slice", 2),
    "PAD": ("Pad", 2),
    "PADV2": ("PadV2", 2),
    "CONCATENATION": ("Concatenation", 2),
    "QUANTIZE": ("Quantize", 2),
    "DEQUANTIZE": ("Dequantize", 2),
    "RELU": (None, 2),
    "RELU6": (None, 2),
    "LEAKY_RELU": ("LeakyRelu", 2),
    "PRELU": (None, 1),
    "LOGISTIC": (None, 2),
    "TANH": (None, 2),
    "HARD_SWISH": ("HardSwish", 1),
    "GELU": ("Gelu", 2),
    "ELU": (None, 1),
    "ABS": ("Abs", 2),
    "EXP": ("Exp", 2),
    "LOG": (None, 2),
    "BATCH_MATMUL": ("BatchMatMul", 2),
}
_ENUMS = {"padding": tflite.Padding, "fused_activation_function": tflite.ActivationFunctionType}
_LAST_SHORT_CODE = 127  # Operators were first numbered in one byte, which old readers still use.


def with_float_io(network: Network) -> Network:
    inputs = {node: NpuTensor(x.shape, FLOAT32) for node, x in network.inputs.items()}
    outputs = {node: NpuTensor(x.shape, FLOAT32) for node, x in network.outputs.items()}
    first = (Operator("QUANTIZE", (inputs[n],), x, {}, None) for n, x in network.inputs.items())
    last = (Operator("DEQUANTIZE", (x,), outputs[n], {}, None) for n, x in network.outputs.items())
    return replace(
        network, inputs=inputs, outputs=outputs, operators=(*first, *network.operators, *last)
    )


def serialise(network: Network, names: Sequence[str] = ()) -> bytes:
    """The `.tflite` file. `names` are those of the inputs and then the outputs."""
    b, tensors = flatbuffers.Builder(1 << 20), list(network.tensors())
    numbers = {tensor: number for number, tensor in enumerate(tensors)}
    labels = dict(zip((*network.inputs.values(), *network.outputs.values()), names, strict=False))
    by_last_axis = {op.inputs[1] for op in network.operators if op.kind == "DEPTHWISE_CONV_2D"}
    buffers, kinds = {b"": 0}, list(dict.fromkeys(op.kind for op in network.operators))

    def listed(some: Any) -> Array:
        return np.array([numbers[x] for x in some], INT32)

    def tensor_table(x: NpuTensor) -> int:
        settings = {
            "scale": x.steps,
            "zero_point": np.full(len(x.steps), x.zero_point, INT64),
            "quantized_dimension": 3 * (x in by_last_axis),
        }
        return _table(
            b,
            "Tensor",
            shape=np.array(x.shape, INT32),
            type=getattr(tflite.TensorType, x.dtype.name.upper()),
            buffer=0 if x.data is None else buffers.setdefault(x.data.tobytes(), len(buffers)),
            name=labels.get(x, f"tensor_{numbers[x]}").encode(errors="replace"),
            quantization=_table(b, "QuantizationParameters", **settings) if len(x.steps) else None,
        )

    def operator_table(op: Operator) -> int:
        name = (table := _SCHEMA[op.kind][0]) and f"{table}Options"
        options = {k: getattr(_ENUMS[k], x) if k in _ENUMS else x for k, x in op.options.items()}
        return _table(
            b,
            "Operator",
            opcode_index=kinds.index(op.kind),
            inputs=listed(op.inputs),
            outputs=listed([op.output]),
            builtin_options_type=name and getattr(tflite.BuiltinOptions, name),
            builtin_options=name and _table(b, name, **options),
        )

    def code_table(kind: str) -> int:
        code = getattr(tflite.BuiltinOperator, kind)
        short, version = min(code, _LAST_SHORT_CODE), _SCHEMA[kind][1]
        return _table(
            b, "OperatorCode", deprecated_builtin_code=short, builtin_code=code, version=version
        )

    def buffer_table(data: bytes) -> int:
        b.Prep(16, len(data))
        return _table(b, "Buffer", data=b.CreateByteVector(data) if data else None)

    graph = _table(
        b,
        "SubGraph",
        tensors=list(map(tensor_table, tensors)),
        inputs=listed(network.inputs.values()),
        outputs=listed(network.outputs.values()),
        operators=list(map(operator_table, network.operators)),
        name=b"main",
    )
    model = _table(
        b,
        "Model",
        version=3,
        operator_codes=list(map(code_table, kinds)),
        subgraphs=[graph],
        description=b"Tensmith",
        buffers=list(map(buffer_table, buffers)),
    )
    b.Finish(model, b"TFL3")
    return bytes(b.Output())


def io_sizes(data: bytes) -> tuple[list[int], list[int]]:
    """The elements of each input, and of each output."""
    graph = tflite.Model.GetRootAs(data).Subgraphs(0)
    inputs, outputs = (
        [int(np.prod(graph.Tensors(n).ShapeAsNumpy())) for n in numbers]
        for numbers in (graph.InputsAsNumpy(), graph.OutputsAsNumpy())
    )
    return inputs, outputs


def constant_bytes(data: bytes) -> int:
    """The bytes of the weights, the biases and the other constant tensors."""
    model = tflite.Model.GetRootAs(data)
    return sum(model.Buffers(n).DataLength() for n in range(model.BuffersLength()))


def _table(b: Any, table: str, /, **fields: Any) -> int:
    """Writes a table by the schema's functions. A list has offsets, and None is left out."""

    def written(value: Any) -> Any:
        if isinstance(value, list):
            b.StartVector(4, len(value), 4)
            for offset in reversed(value):
                b.PrependUOffsetTRelative(offset)
            return b.EndVector()
        if isinstance(value, np.ndarray):
            return b.CreateNumpyVector(value)
        return b.CreateString(value) if isinstance(value, bytes) else value

    values = {name: written(value) for name, value in fields.items() if value is not None}
    getattr(tflite, f"{table}Start")(b)
    for name, value in values.items():
        getattr(tflite, f"{table}Add{name.title().replace('_', '')}")(b, value)
    offset: int = getattr(tflite, f"{table}End")(b)
    return offset
