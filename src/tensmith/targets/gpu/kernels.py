"""Writes a stage as a Triton kernel: a block of elements, or of rows, for each program."""

from collections.abc import Iterator, Sequence

from tensmith.core import functions
from tensmith.core.shapes import Index, Shape, broadcast_index
from tensmith.core.symbolic import Size, bounds, ceil_divide, product, typical
from tensmith.graph import ops
from tensmith.graph.ir import Node
from tensmith.library.loops import Run
from tensmith.schedule.fusion import Stage
from tensmith.targets.gpu import spelling
from tensmith.targets.gpu.body import KernelText
from tensmith.targets.gpu.placement import GpuLayouts
from tensmith.targets.gpu.reading import Reader

# These sizes are conventional ones, and not tuned.
_BLOCK = 1024  # elements for each program of four warps
_LARGEST_TILE = 4096  # A longer row does not stay in registers, and is read once for each pass.
_LEAST_LOOPED = 128
_STRIDED_ROWS = 16  # in a tile, where it is neighbouring rows that are neighbours in memory
_INT32_REACH = (1 << 31) - 2 * _LARGEST_TILE


def write_kernel(
    stage: Stage, memory: GpuLayouts, is_wide: bool = False
) -> tuple[KernelText, Size, int]:
    """The kernel, the number of its programs, and the warps of each."""
    body = KernelText(is_wide)
    reader = Reader(body, stage, memory)
    reductions = [node for node in stage.per_row if isinstance(node.op, ops.Reduce)]
    programs, block = _rows(reader, stage, reductions) if reductions else _elements(reader)
    if body.reach > _INT32_REACH and not is_wide:
        return write_kernel(stage, memory, is_wide=True)
    if is_wide:
        sizes = body.dimensions.values()
        body.lines[:0] = [(f"    {n} = tl.cast({n}, tl.int64)", None) for n in sizes]
    return body, programs, 4 if block < _LARGEST_TILE else 8


def _elements(reader: Reader) -> tuple[Size, int]:
    """Gives the number of programs, and the elements in each."""
    root, size = reader.root, reader.root.type.size
    block = min(_BLOCK, _power_of_two(bounds(size)[1]))
    i = reader.body.lanes("i", _own_block(reader.body, block), size)
    reader.write(_place((0,) * root.rank, i, root.shape, reader.memory.orders[root]), i)
    return ceil_divide(size, block), block


def _rows(reader: Reader, stage: Stage, reductions: Sequence[Node]) -> tuple[Size, int]:
    """A pass over the rows for each reduction, and one more to write them."""
    assert stage.frame is not None
    body = reader.body
    shape = stage.frame.shape
    order = reader.memory.orders[reductions[0].operands[0]]
    across = [axis for axis in order if axis not in stage.frame.axes]
    along = [axis for axis in order if axis in stage.frame.axes]
    count, length = (product(shape[axis] for axis in axes) for axes in (across, along))
    is_strided = [axis for axis in order if shape[axis] != 1][-1] in across
    height, width = _tile(count, length, is_strided)
    is_looped = bounds(length)[1] > width
    row = body.lanes("row", _own_block(body, height, "[:, None]"), count)
    start = _place((0,) * len(shape), row, shape, across)
    columns = f"tl.arange(0, {width})[None, :]{body.widening}"
    whole = 0 if is_looped else body.lanes("column", columns, length)

    def sweep() -> Iterator[tuple[Index, Size]]:
        if not is_looped:
            yield _place(start, whole, shape, along), whole
            return
        with body.loop(f"first in range(0, {body.spell(length)}, {width})"):
            column = body.lanes("column", f"first + {columns}", length)
            yield _place(start, column, shape, along), column

    for node in stage.per_row:
        if not isinstance(node.op, ops.Reduce):
            reader.read(node, broadcast_index(start, node.shape), node)  # once, outside the loops
            continue
        function, dtype = node.op.function, node.dtype
        identity = functions.identity(function, dtype)
        neutral = spelling.bare(identity, dtype) or spelling.full(identity, dtype)
        terms = body.fresh("terms")
        if is_looped or length == 0:
            body.write(f"{terms} = {spelling.full(identity, dtype, f'({height}, {width})')}")
        for index, _ in sweep() if length != 0 else ():
            term = f"tl.where(column_mask, {reader.read(node.operands[0], index, node)}, {neutral})"
            term = spelling.apply(function, dtype, terms, term) if is_looped else term
            body.write(f"{terms} = {term}")
        reader.given[node] = body.let(spelling.along_rows(function, dtype, terms))
    if stage.root.shape == stage.frame.reduced:
        reader.write(start, row)
    else:
        for index, column in sweep():
            reader.write(index, row, column)
    return ceil_divide(count, height), height * width


def _tile(count: Size, length: Size, is_strided: bool) -> tuple[int, int]:
    """How many rows a program takes, and how many of their elements at once."""
    rows = _power_of_two(bounds(count)[1])
    least = min(rows, _STRIDED_ROWS if is_strided else 1)
    longest, usual = bounds(length)[1], max(typical(length), _LEAST_LOOPED)
    # A dynamic length whose bound is far above its typical value loops in tiles for that value.
    width = min(_power_of_two(longest if longest <= 4 * usual else usual), _LARGEST_TILE // least)
    return max(least, min(rows, _BLOCK // width)), width


def _own_block(body: KernelText, size: int, axes: str = "") -> str:
    return f"tl.program_id(0){body.widening} * {size} + tl.arange(0, {size}){axes}"


def _place(index: Index, position: Size, shape: Shape, axes: Sequence[int]) -> Index:
    """`index` with these axes, outermost first, set from a position among their elements."""
    return Run(tuple(axes), tuple(shape[axis] for axis in axes)).place(index, position)


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
