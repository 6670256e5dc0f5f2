"""LU, Cholesky and triangular solves, blocked so that most of the work is in register tiles."""

from tensmith.core.dtypes import FLOAT32, INT32, INT64
from tensmith.core.symbolic import Size, ceil_divide, minimum
from tensmith.core.terms import Term
from tensmith.graph import ops
from tensmith.graph.ir import Node
from tensmith.library import maths
from tensmith.library.fused_stage import FusedStage
from tensmith.library.matrices.scratch import Scratch, elements_of, number, strip_task, variable


def emit_lu(fused: FusedStage, op: ops.LU, x: Node) -> None:
    """Right-looking, by panels that are one vector wide."""
    k, (rows, columns) = fused.k, x.shape[-2:]
    batch, steps = k.tasks(*x.shape[:-2]), minimum(rows, columns)
    a = Scratch(k, x.dtype, rows, columns)
    a.fill(elements_of(fused, x, batch))

    def multipliers(i: Size, p: Size) -> Term:
        return a[i, p]

    for panel in k.loop(0, ceil_divide(steps, a.width)):
        start = panel * a.width
        stop = minimum(start + a.width, steps)
        for j in k.loop(start, stop):
            best = _pivot_row(a, j)
            fused.write((*batch, rows, j), best.to(x.dtype).value)
            other = k.to_index(best.value, rows, None)
            for lanes in a.along_row():
                a[j, lanes], a[other, lanes] = a[other, lanes], a[j, lanes]
            _eliminate_in_panel(a, panel, j)
        for i in k.loop(start + 1, stop):
            for lanes in a.along_row(panel + 1):
                a.subtract_products(i, 1, lanes, start, i, multipliers)
        for top in a.tiles(stop):
            for lanes in a.along_row(panel + 1):
                a.subtract_products(top, a.tile_height, lanes, start, stop, multipliers)
    for i, j in a.places():
        fused.write((*batch, i, j), a[i, j].value)
    for j in k.loop(steps, columns):
        fused.write((*batch, rows, j), a.constant(0).value)


def _pivot_row(a: Scratch, j: Size) -> Term:
    """The first with the largest magnitude. Those are compared as integers, so that NaN wins."""
    k = a.k

    def magnitude(i: Size) -> Term:
        x = a[i, j]
        integer = INT32 if x.dtype == FLOAT32 else INT64
        return x.like(k.bitcast(x.value, integer)) & (1 << 8 * integer.itemsize - 1) - 1

    best, largest = variable(k, number(k, j)), variable(k, magnitude(j))
    for i in k.loop(j + 1, a.rows):
        size = magnitude(i)
        k.assign(best.value, (size > largest).pick(number(k, i), best).value)
        k.assign(largest.value, largest.call("at_least", size).value)
    return best


def _eliminate_in_panel(a: Scratch, panel: Size, j: Size) -> None:
    lanes, pivot = a.lanes(panel), a[j, j]
    lane, column = (number(a.k, n).to(INT32) for n in (a.lanes(0), j - panel * a.width))
    is_right, pivot_row = lane > column, -a[j, lanes]
    divisor = pivot.equals(0).pick(1, pivot)  # If it is 0, so is all below it.
    for i in a.k.loop(j + 1, a.rows):
        # With a reciprocal, a row that repeats another would not cancel exactly.
        multiplier, row = a[i, j] / divisor, a[i, lanes]
        if a.width > 1:
            a[i, lanes] = is_right.pick(multiplier.call("fma", pivot_row, row), row)
        a[i, j] = multiplier


def emit_permutation(fused: FusedStage, op: ops.Permutation, swaps: Node) -> None:
    k = fused.k
    batch, order = k.tasks(*swaps.shape[:-1]), Scratch(k, INT64, op.length, 1)
    order.fill(lambda i, _: number(k, i))
    for j in k.loop(0, minimum(swaps.shape[-1], op.length)):
        wanted = maths.term(k, fused.read(swaps, (*batch, j))).call("at_least", 0)
        other = k.to_index(wanted.call("at_most", number(k, op.length - 1)).value, op.length, None)
        order[j, 0], order[other, 0] = order[other, 0], order[j, 0]
    for i in k.loop(0, op.length):
        fused.write((*batch, i), order[i, 0].value)


def emit_cholesky(fused: FusedStage, op: ops.Cholesky, x: Node) -> None:
    """Left-looking. The scratch has the transposed factor, whose rows are sums of earlier rows."""
    k, size = fused.k, x.shape[-1]
    batch, u = k.tasks(*x.shape[:-2]), Scratch(k, x.dtype, size, size)
    source = elements_of(fused, x, batch)
    u.clear_padding(size)
    for i, j in u.places():
        u[j, i] = source(i, j)

    def factors(i: Size, p: Size) -> Term:
        return u[p, i]

    for top in u.tiles():
        for lanes in u.along_row(top // u.width):
            u.subtract_products(top, u.tile_height, lanes, 0, top, factors)
        for i in u.rows_of_tile(top):
            for lanes in u.along_row(i // u.width):
                u.subtract_products(i, 1, lanes, top, i, factors)
            square = u[i, i]
            root = square.call("sqrt")
            for lanes in u.along_row(i // u.width):
                u[i, lanes] = u[i, lanes] / root
            u[i, i] = (root > 0).pick(root, square)
    for i, j in u.places():
        fused.write((*batch, i, j), (number(k, j - i).to(INT32) > 0).pick(0, u[j, i]).value)


def emit_triangular_solve(fused: FusedStage, op: ops.TriangularSolve, x: Node, t: Node) -> None:
    """Forward substitution. An upper triangle is a lower one, with both axes reversed."""
    batch, span, y = strip_task(fused.k, x)
    source, square = (elements_of(fused, node, batch) for node in (x, t))

    def actual(i: Size) -> Size:
        return y.rows - 1 - i if op.upper else i

    def triangle(i: Size, p: Size) -> Term:
        return square(actual(i), actual(p))

    y.fill(lambda i, j: source(actual(i), j), span)
    for top in y.tiles():
        for lanes in y.along_row():
            y.subtract_products(top, y.tile_height, lanes, 0, top, triangle)
            for i in y.rows_of_tile(top):
                y.subtract_products(i, 1, lanes, top, i, triangle)
                if not op.unit:
                    y[i, lanes] = y[i, lanes] / triangle(i, i)
    for i, j in y.places(span):
        fused.write((*batch, actual(i), j), y[i, j - span.start].value)
