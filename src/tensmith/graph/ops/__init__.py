"""The primitive operators. Each is one class, with its type rule and its meaning."""

from tensmith.graph.ops.arithmetic import Bitcast, Cast, Checked, Elementwise, Order, Reduce, Scan
from tensmith.graph.ops.boxes import RoiAlign, Suppress
from tensmith.graph.ops.control import COUNT, FLAG, Branch, Control, Loop, Result
from tensmith.graph.ops.decoding import CausalAttention, PagedAttention
from tensmith.graph.ops.effects import BindSize, WriteRows
from tensmith.graph.ops.fourier import AsComplex, AsReal, Fourier, ShortFourier
from tensmith.graph.ops.grouped import GroupedMatMul, QuantizeGroups
from tensmith.graph.ops.launch import Launch
from tensmith.graph.ops.matrices import (
    LU,
    Cholesky,
    Diagonalise,
    Householder,
    MatrixOp,
    Permutation,
    Reflect,
    TriangularSolve,
)
from tensmith.graph.ops.movement import Concat, Gather, Interleave, Pad, Scatter, Shuffle
from tensmith.graph.ops.packed import (
    PACKED,
    PANEL,
    DepthwiseConv,
    IntegerWinogradConv,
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
LINEAR_ALGEBRA = (MatrixOp, Permutation)
ON_BOXES = (Suppress, RoiAlign)

__all__ = [
    "COUNT",
    "FLAG",
    "LINEAR_ALGEBRA",
    "LU",
    "ON_BOXES",
    "PACKED",
    "PANEL",
    "POINTWISE",
    "AsComplex",
    "AsReal",
    "Attention",
    "BindSize",
    "Bitcast",
    "Branch",
    "Broadcast",
    "Cast",
    "CausalAttention",
    "Checked",
    "Cholesky",
    "Concat",
    "Constant",
    "Control",
    "Conv",
    "DepthwiseConv",
    "Dequantize",
    "Diagonalise",
    "Elementwise",
    "Fourier",
    "Gather",
    "GroupedMatMul",
    "Householder",
    "Input",
    "IntegerWinogradConv",
    "Interleave",
    "Iota",
    "Key",
    "Launch",
    "Literal",
    "Loop",
    "MatMul",
    "MatrixOp",
    "Narrow",
    "Order",
    "PackedConv",
    "PackedMatMul",
    "Pad",
    "PagedAttention",
    "Permutation",
    "Permute",
    "Pool",
    "Quantize",
    "QuantizeGroups",
    "Reduce",
    "Reflect",
    "Reshape",
    "Result",
    "RoiAlign",
    "Rounding",
    "Scan",
    "Scatter",
    "ShortFourier",
    "Shuffle",
    "Slice",
    "Source",
    "Strided",
    "Suppress",
    "TriangularSolve",
    "View",
    "Window",
    "WinogradConv",
    "Words",
    "WriteRows",
]
