"""Matrix multiplication on packed weights."""

from tensmith.core.shapes import Index, Shape, broadcast_index, unflatten
from tensmith.core.symbolic import Size, product
from tensmith.graph.ir import Node
from tensmith.graph.ops import PANEL
from tensmith.library import gemm
from tensmith.library.arithmetic import Arithmetic
from tensmith.library.fused_stage import FusedStage


def first_row_axis(node: Node, right_batch: Shape) -> int:
    """Trailing batch axes that share the right operand are just more rows."""
    split, right_batch = node.rank - 2, (1,) * (node.rank - 2 - len(right_batch)) + right_batch
    while split and right_batch[split - 1] == 1:
        split -= 1
    return split


def emit_matmul(fused: FusedStage) -> None:
    node = fused.stage.anchor
    assert node is not None
    a, b = node.operands
    split = first_row_axis(node, b.shape[:-3])
    rows = node.shape[split:-1]

    def problem(batch: Index) -> gemm.Gemm:
        def leading(row: Size) -> Index:
            return (*batch, *unflatten(row, rows))

        def weight(step: Size, column: Size) -> Index:
            matrix = broadcast_index(leading(0)[:-1], b.shape[:-3])
            return (*matrix, column // PANEL, step, column % PANEL)

        return gemm.Gemm(
            rows=product(rows),
            columns=node.shape[-1],
            depth=b.shape[-2:-1],
            left=lambda row, step, part: fused.read_left(
                a, broadcast_index((*leading(row), *step), a.shape), -1, part
            ),
            right=lambda step, column: fused.read(b, weight(step[0], column)),
            finish=lambda row, column, value: fused.finish((*leading(row), column), value),
            finish_cost=fused.cost,
            epilogue_io=lambda row, column: fused.epilogue_io((*leading(row), column)),
            start=lambda column: fused.start((*leading(0), column)),
            arithmetic=Arithmetic.of(node),
            panel=lambda column: fused.address(b, weight(0, column)),
        )

    gemm.multiply_in_parallel(fused.k, node.shape[:split], problem)
