"""The primitive operators. Each is one class, with its type rule and its meaning."""

from tensmith.graph.ops.arithmetic import Cast, Elementwise, Reduce, Scan
from tensmith.graph.ops.movement import Concat, Gather, Pad
from tensmith.graph.ops.packed import PANEL, DepthwiseConv, PackedConv, PackedMatMul
from tensmith.graph.ops.products import Attention, MatMul
from tensmith.graph.ops.sources import Constant, Input, Iota, Literal, Source
from tensmith.graph.ops.views import Broadcast, Permute, Reshape, Slice, View
from tensmith.graph.ops.windows import Conv, Pool, Window

__all__ = [
    "PANEL",
    "Attention",
    "Broadcast",
    "Cast",
    "Concat",
    "Constant",
    "Conv",
    "DepthwiseConv",
    "Elementwise",
    "Gather",
    "Input",
    "Iota",
    "Literal",
    "MatMul",
    "PackedConv",
    "PackedMatMul",
    "Pad",
    "Permute",
    "Pool",
    "Reduce",
    "Reshape",
    "Scan",
    "Slice",
    "Source",
    "View",
    "Window",
]
