"""The primitive operators. Each is one class, with its type rule and its meaning."""

from tensmith.graph.ops.arithmetic import Bitcast, Cast, Checked, Elementwise, Order, Reduce, Scan
from tensmith.graph.ops.control import COUNT, FLAG, Branch, Control, Loop, Result
from tensmith.graph.ops.effects import BindSize, WriteRows
from tensmith.graph.ops.launch import Launch
from tensmith.graph.ops.movement import Concat, Gather, Pad, Scatter, Shuffle
from tensmith.graph.ops.packed import (
    PACKED,
    PANEL,
    DepthwiseConv,
    Narrow,
    PackedConv,
    PackedMatMul,
    WinogradConv,
    Words,
)
from tensmith.graph.ops.products import Attention, MatMul
from tensmith.graph.ops.quantised import Dequantize, Quantize, Rounding
from tensmith.graph.ops.sources import Constant, Input, Iota, Key, Literal, Source
from tensmith.graph.ops.views import Broadcast, Permute, Reshape, Slice, Strided, View
from tensmith.graph.ops.windows import Conv, Pool, Window

# Each element of the result depends only on the operands' elements at its own place.
POINTWISE = (Elementwise, Cast, Bitcast, Checked, Quantize, Dequantize)

__all__ = [
    "COUNT",
    "FLAG",
    "PACKED",
    "PANEL",
    "POINTWISE",
    "Attention",
    "BindSize",
    "Bitcast",
    "Branch",
    "Broadcast",
    "Cast",
    "Checked",
    "Concat",
    "Constant",
    "Control",
    "Conv",
    "DepthwiseConv",
    "Dequantize",
    "Elementwise",
    "Gather",
    "Input",
    "Iota",
    "Key",
    "Launch",
    "Literal",
    "Loop",
    "MatMul",
    "Narrow",
    "Order",
    "PackedConv",
    "PackedMatMul",
    "Pad",
    "Permute",
    "Pool",
    "Quantize",
    "Reduce",
    "Reshape",
    "Result",
    "Rounding",
    "Scan",
    "Scatter",
    "Shuffle",
    "Slice",
    "Source",
    "Strided",
    "View",
    "Window",
    "WinogradConv",
    "Words",
    "WriteRows",
]
