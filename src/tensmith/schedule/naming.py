"""Names a stage for the kind of kernel that computes it, and for its precision."""

from collections.abc import Sequence

from tensmith.core.dtypes import BFLOAT16, FLOAT16, INT8, INTEGERS
from tensmith.core.symbolic import typical
from tensmith.graph import ops
from tensmith.graph.ir import Node

_KERNELS: dict[type, str] = {
    ops.MatMul: "matmul",
    ops.PackedMatMul: "matmul",
    ops.GroupedMatMul: "matmul",
    ops.QuantizeGroups: "quantize",
    ops.PagedAttention: "attention",
    ops.PackedConv: "conv",
    ops.WinogradConv: "conv",
    ops.IntegerWinogradConv: "conv",
    ops.DepthwiseConv: "depthwise",
    ops.Pool: "pool",
    ops.Attention: "attention",
    ops.Concat: "concat",
    ops.Interleave: "concat",
    ops.Pad: "pad",
    ops.Scan: "scan",
    ops.Shuffle: "shuffle",
    ops.Scatter: "scatter",
    ops.WriteRows: "scatter",
    ops.BindSize: "size",
    ops.Order: "sort",
    ops.Fourier: "fft",
    ops.ShortFourier: "fft",
    ops.LU: "lu",
    ops.Permutation: "permutation",
    ops.Cholesky: "cholesky",
    ops.TriangularSolve: "solve",
    ops.Householder: "qr",
    ops.Reflect: "reflect",
    ops.Diagonalise: "diagonalise",
    ops.Suppress: "nms",
    ops.RoiAlign: "roi_align",
    ops.Loop: "loop",
    ops.Branch: "branch",
}
_CARRIERS = (ops.View, ops.Pad, ops.Concat, ops.Pool, ops.Reduce, ops.Words, ops.Cast, ops.Bitcast)


def name_of(anchor: Node | None, nodes: Sequence[Node], has_rows: bool) -> str:
    root = nodes[-1]
    if anchor:
        return _KERNELS[type(anchor.op)] + _precision_of(anchor)
    if isinstance(root.op, ops.Launch):
        return root.op.program.name
    reads = (x for node in nodes for x in node.operands if x not in nodes)
    data = [x for x in reads if not isinstance(x.op, ops.Constant | ops.Literal)]
    is_integer = data and _is_quantised(max(data, key=lambda x: typical(x.type.size)))
    reduces = has_rows or any(isinstance(x.op, ops.Reduce) for x in nodes)
    kernel = _KERNELS.get(type(root.op), "reduce" if reduces else "elementwise")
    if is_integer and root.dtype in INTEGERS:
        return f"{kernel}_int8"
    if any(isinstance(x.op, ops.Quantize) for x in nodes):
        return "quantize"
    return "dequantize" if isinstance(root.op, ops.Dequantize) and not reduces else kernel


def _precision_of(anchor: Node) -> str:
    if isinstance(anchor.op, ops.GroupedMatMul):
        return f"_int{anchor.op.bits}"
    narrow = anchor.op.narrow if isinstance(anchor.op, ops.PACKED) else None
    if narrow is None:
        return "_int8" * _is_quantised(anchor.operands[0])
    return {INT8: "_int8", BFLOAT16: "_bf16", FLOAT16: "_fp16"}.get(narrow.right, "_fp8")


def _is_quantised(node: Node) -> bool:
    """Whether it holds what a `Quantize` has made, moved about or added up."""
    while node.dtype in INTEGERS and isinstance(node.op, _CARRIERS):
        node = node.operands[0]
    return isinstance(node.op, ops.Quantize)
