"""Linear algebra that every front end can offer, in terms of the operators in `ops/matrices.py`.

Matrices are the last two axes, and the leading ones broadcast. Elimination works in the operand's
type. Reflections and rotations work in float64, as they round each element many times over.
"""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from tensmith.core.dtypes import FLOAT32, FLOAT64, INT64, DType
from tensmith.core.shapes import broadcast_shapes
from tensmith.core.symbolic import Size, minimum
from tensmith.core.terms import Term
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.formulas import ceil, sign
from tensmith.graph.ir import IllTyped, Node

_EXPONENT_BITS = 0x7FF << 52  # of a float64

# Shapes


def transposed(g: GraphBuilder, x: Node) -> Node:
    return g.move_axis(x, -1, -2)


def corner(g: GraphBuilder, x: Node, rows: Size, columns: Size) -> Node:
    return g.slice(g.slice(x, x.rank - 2, 0, rows), x.rank - 1, 0, columns)


def as_row(g: GraphBuilder, x: Node) -> Node:
    return g.reshape(x, (*x.shape[:-1], 1, x.shape[-1]))


def as_column(g: GraphBuilder, x: Node) -> Node:
    return g.reshape(x, (*x.shape, 1))


def diagonal(g: GraphBuilder, x: Node) -> Node:
    count = minimum(*x.shape[-2:])
    return _take_rows(g, x, x.shape[:-2], g.iota(count), g.iota(count))


def _take_rows(g: GraphBuilder, x: Node, batch: Sequence[Size], *indices: Node) -> Node:
    """For each matrix or vector of a batch, what its own row of each index picks."""
    places = [g.iota(extent, len(batch) - axis) for axis, extent in enumerate(batch)]
    return g.take(g.broadcast(x, (*batch, *x.shape[len(batch) :])), [*places, *indices])


def _height(g: GraphBuilder, rows: Size, columns: Size) -> Term:
    """How far above the diagonal each element is."""
    return g.term(g.iota(columns)) - g.term(g.iota(rows, 1))


def identity(g: GraphBuilder, rows: Size, columns: Size, dtype: DType) -> Node:
    result: Node = _height(g, rows, columns).equals(0).to(dtype).value
    return result


def upper_triangle(g: GraphBuilder, x: Node) -> Node:
    return g.apply("select", (_height(g, *x.shape[-2:]) < 0).value, 0, x)


def unit_lower_triangle(g: GraphBuilder, x: Node) -> Node:
    rows, columns = x.shape[-2:]
    is_below = _height(g, rows, columns) < 0
    return g.apply("select", is_below.value, x, identity(g, rows, columns, x.dtype))


def _batch_of(*matrices: Node) -> tuple[Size, ...]:
    batch = broadcast_shapes(*(x.shape[:-2] for x in matrices))
    if batch is None:
        raise IllTyped("the leading axes do not broadcast")
    return batch


def _on_batch(g: GraphBuilder, op: ops.MatrixOp, x: Node, other: Node) -> Node:
    leading = (*_batch_of(x, other), x.shape[-2])
    return g.add(op, *(g.broadcast(y, (*leading, y.shape[-1])) for y in (x, other)))


def _without_last_row(g: GraphBuilder, packed: Node) -> tuple[Node, Node]:
    """The factors, and the value for each step that follows them."""
    *batch, rows, columns = packed.shape
    steps = minimum(rows - 1, columns)
    last = corner(g, g.slice(packed, len(batch), rows - 1, 1), 1, steps)
    return corner(g, packed, rows - 1, columns), g.reshape(last, (*batch, steps))


def _reduced(g: GraphBuilder, function: str, x: Term) -> Term:
    """Along the last axis, which goes."""
    node = x.value
    return g.term(g.reshape(g.reduce(function, node, [node.rank - 1]), node.shape[:-1]))


def first_true(g: GraphBuilder, flags: Term) -> Term:
    """Its place along the last axis, counted from 1, or else 0: the form of LAPACK's `info`."""
    count = flags.value.shape[-1]
    first = _reduced(g, "minimum", flags.pick(g.term(g.iota(count)), count))
    return (first < count).pick(first + 1, 0)


# Elimination


def solve_triangular(g: GraphBuilder, t: Node, x: Node, upper: bool, unit: bool = False) -> Node:
    return _on_batch(g, ops.TriangularSolve(upper, unit), x, t)


def cholesky(g: GraphBuilder, x: Node) -> tuple[Node, Term]:
    """The lower factor, and the order of the first leading minor that is not positive, or 0."""
    factor = g.add(ops.Cholesky(), x)
    return factor, first_true(g, ~(g.term(diagonal(g, factor)) > 0))


def cholesky_solve(g: GraphBuilder, lower: Node, x: Node) -> Node:
    return solve_triangular(g, transposed(g, lower), solve_triangular(g, lower, x, False), True)


@dataclass(frozen=True)
class PivotedLU:
    g: GraphBuilder
    factors: Node  # U, and below its diagonal L
    swaps: Node  # the row that each step swapped in, counted from 0

    @staticmethod
    def of(g: GraphBuilder, x: Node) -> "PivotedLU":
        factors, swaps = _without_last_row(g, g.add(ops.LU(), x))
        return PivotedLU(g, factors, g.cast(swaps, INT64))

    def pivots(self) -> Term:
        return self.g.term(diagonal(self.g, self.factors))

    def first_zero_pivot(self) -> Term:
        return first_true(self.g, self.pivots().equals(0))

    def order(self) -> Node:
        """The row of the matrix that each row of `L @ U` is."""
        return self.g.add(ops.Permutation(self.factors.shape[-2]), self.swaps)

    def permutation(self) -> Node:
        """The P for which `P @ L @ U` is the matrix."""
        g, order = self.g, self.order()
        is_one = g.apply("equal", g.iota(order.shape[-1], 1), as_row(g, order))
        return g.cast(is_one, self.factors.dtype)

    def solve(self, x: Node) -> Node:
        g, batch = self.g, _batch_of(self.factors, x)
        x = g.broadcast(x, (*batch, *x.shape[-2:]))
        return self._substitute(_take_rows(g, x, batch, self.order()))

    def solve_transposed(self, x: Node) -> Node:
        g, factors = self.g, transposed(self.g, self.factors)
        x = solve_triangular(g, factors, solve_triangular(g, factors, x, False), True, unit=True)
        places = g.add(ops.Order(False, x.shape[-2]), self.order())
        return _take_rows(g, x, x.shape[:-2], places)

    def inverse(self) -> Node:
        return self._substitute(transposed(self.g, self.permutation()))

    def determinant(self) -> Node:
        product = _reduced(self.g, "multiply", self._signed_pivots().to(FLOAT64))
        return self.g.cast(product.value, self.factors.dtype)

    def log_determinant(self) -> tuple[Node, Node]:
        """The determinant's sign, and the logarithm of its magnitude."""
        signs, logarithms = sign(self._signed_pivots()), abs(self.pivots()).call("log")
        return _reduced(self.g, "multiply", signs).value, _reduced(self.g, "add", logarithms).value

    def _signed_pivots(self) -> Term:
        g, pivots = self.g, self.pivots()
        return g.term(self.swaps).equals(g.term(g.iota(self.swaps.shape[-1]))).pick(pivots, -pivots)

    def _substitute(self, x: Node) -> Node:
        x = solve_triangular(self.g, self.factors, x, False, unit=True)
        return solve_triangular(self.g, self.factors, x, True)


# Reflections


@dataclass(frozen=True)
class HouseholderQR:
    """All that it gives is float64."""

    g: GraphBuilder
    factors: Node  # R, and below its diagonal the reflectors
    taus: Node

    @staticmethod
    def of(g: GraphBuilder, x: Node) -> "HouseholderQR":
        packed = g.add(ops.Householder(), g.cast(x, FLOAT64))
        return HouseholderQR(g, *_without_last_row(g, packed))

    def q_times(self, x: Node, transposes: bool = False) -> Node:
        g, shape = self.g, (self.factors.shape[-2], self.taus.shape[-1])
        parts = (
            g.cast(y, FLOAT64) for y in (as_row(g, self.taus), corner(g, self.factors, *shape))
        )
        reflectors = g.apply("select", _height(g, *shape).equals(0).value, *parts)
        return _on_batch(g, ops.Reflect(transposes), g.cast(x, FLOAT64), reflectors)

    def q(self, columns: Size) -> Node:
        return self.q_times(identity(self.g, self.factors.shape[-2], columns, FLOAT64))

    def r(self, rows: Size) -> Node:
        return upper_triangle(self.g, corner(self.g, self.factors, rows, self.factors.shape[-1]))


# Eigenvalues and singular values


@dataclass(frozen=True)
class _Scaled:
    """Matrices as `Diagonalise` takes them. One that is not finite becomes zero, and gives NaN."""

    g: GraphBuilder
    matrix: Node
    scale: Term
    dtype: DType

    @staticmethod
    def of(g: GraphBuilder, x: Node) -> "_Scaled":
        """The scale is a power of two, and so rounds nothing."""
        wide = g.cast(x, FLOAT64)
        exponents = g.apply("and", g.add(ops.Bitcast(INT64), wide), _EXPONENT_BITS)
        peak = g.add(ops.Bitcast(FLOAT64), g.reduce("maximum", exponents, [x.rank - 2, x.rank - 1]))
        scale = g.term(peak).call("at_least", sys.float_info.min)
        return _Scaled(g, (scale < math.inf).pick(g.term(wide) / scale, 0).value, scale, x.dtype)

    def vectors(self, x: Term) -> Node:
        return self.g.cast((self.scale < math.inf).pick(x, math.nan).value, self.dtype)

    def values(self, x: Node) -> Node:
        return self.g.reshape(self.vectors(self.g.term(as_row(self.g, x)) * self.scale), x.shape)


def _diagonalise(g: GraphBuilder, x: Node, op: ops.Diagonalise) -> tuple[Node, list[Node]]:
    """The values, and each basis as columns. Eigenvalues rise, and singular values fall."""
    rows, size, axis = g.add(op, x), x.shape[-1], x.rank - 1
    values = g.reshape(g.slice(rows, axis, 0, 1), x.shape[:-1])
    keys = values if op.symmetric else g.apply("abs", values)
    rows = _take_rows(g, rows, x.shape[:-2], g.add(ops.Order(not op.symmetric, size), keys))
    bases = [transposed(g, g.slice(rows, axis, 1 + n * size, size)) for n in range(op.bases)]
    return g.reshape(g.slice(rows, axis, 0, 1), values.shape), bases


def _signs(g: GraphBuilder, columns: Node) -> Term:
    """A sign for each column that flips with it, so that all targets give the same vectors.

    The weights are irrational, which keeps the sum away from zero for a matrix with symmetries.
    """
    weighted = g.term(columns) / (g.term(g.iota(columns.shape[-2], 1)).to(FLOAT64) + math.pi)
    total = g.term(g.reduce("add", weighted.value, [columns.rank - 2]))
    return 1 - 2 * (total < 0).to(FLOAT64)


def eigh(g: GraphBuilder, x: Node, with_vectors: bool = True) -> list[Node]:
    """The rising eigenvalues, and any eigenvectors. Only the lower triangle counts."""
    is_above = _height(g, *x.shape[-2:]) > 0
    scaled = _Scaled.of(g, g.apply("select", is_above.value, transposed(g, x), x))
    values, bases = _diagonalise(g, scaled.matrix, ops.Diagonalise(True, with_vectors))
    return [scaled.values(values), *(scaled.vectors(g.term(y) * _signs(g, y)) for y in bases)]


def _signed_svd(
    g: GraphBuilder, x: Node, count: Size, with_vectors: bool, full: bool
) -> tuple[Node, list[Node]]:
    """QR takes a matrix down to a square of `count` rows, along each axis that may be longer."""
    rows, columns = x.shape[-2:]
    if rows == count == columns:
        return _diagonalise(g, x, ops.Diagonalise(False, with_vectors))
    if rows == count:
        values, bases = _signed_svd(g, transposed(g, x), count, with_vectors, full)
        return values, bases[::-1]
    qr, width = HouseholderQR.of(g, x), rows if full else count
    values, bases = _signed_svd(g, qr.r(count), count, with_vectors, full)
    if with_vectors:
        padded = g.term(g.pad(bases[0], [(0, rows - count), (0, width - count)]))
        further = identity(g, rows, width, FLOAT64)
        bases[0] = qr.q_times((g.term(g.iota(width)) < count).pick(padded, further).value)
    return values, bases


def singular_values(g: GraphBuilder, x: Node) -> Node:
    scaled = _Scaled.of(g, x)
    values, _ = _signed_svd(g, scaled.matrix, minimum(*x.shape[-2:]), False, False)
    return scaled.values(g.apply("abs", values))


def svd(g: GraphBuilder, x: Node, full: bool) -> tuple[Node, Node, Node]:
    """U, the falling singular values, and V."""
    scaled, count = _Scaled.of(g, x), minimum(*x.shape[-2:])
    values, (u, v) = _signed_svd(g, scaled.matrix, count, True, full)
    right = _signs(g, corner(g, v, x.shape[-1], count))
    left = (g.term(as_row(g, values)) < 0).pick(-right, right)
    u, v = (
        scaled.vectors(g.term(y) * g.pad(signs.value, [(0, y.shape[-1] - count)], 1))
        for y, signs in ((u, left), (v, right))
    )
    return u, scaled.values(g.apply("abs", values)), v


def pseudoinverse(
    g: GraphBuilder, x: Node, symmetric: bool, absolute: Node, relative: Node
) -> Node:
    """A singular value counts if it is above both tolerances, which broadcast with the batch."""
    if symmetric:
        values, u = eigh(g, x)
        v = u
    else:
        u, values, v = svd(g, x, full=False)
    sizes = abs(g.term(values)).to(FLOAT64)
    peak = _reduced(g, "maximum", sizes)
    limit = (peak * g.term(g.cast(relative, FLOAT64))).call("maximum", g.cast(absolute, FLOAT64))
    weights = (sizes <= g.term(as_column(g, limit.value))).pick(0, 1 / g.term(values))
    return g.add(ops.MatMul(), g.apply("multiply", v, as_row(g, weights.value)), transposed(g, u))


# The exponential


def exponential(g: GraphBuilder, x: Node) -> Node:
    """Halves each matrix until its norm is at most 1, sums Taylor's series, and squares back."""
    wide = g.term(g.cast(x, FLOAT64))
    sums = g.reduce("add", abs(wide).value, [x.rank - 2])
    norm = g.term(g.reduce("maximum", sums, [x.rank - 1]))
    halvings = (norm < math.inf).pick(ceil(norm.call("at_least", 1).call("log2")), 0)
    small = (norm < math.inf).pick(wide * (-halvings).call("exp2"), math.nan)
    series = _taylor(g, small.value, 16 if x.dtype == FLOAT32 else 20)
    counts = halvings.to(INT64).value
    most = g.reshape(g.reduce("maximum", counts, range(x.rank)), ())

    body = GraphBuilder()
    body.origins = g.origins
    done = body.term(body.input("", INT64, ()))
    power, own, limit = (body.input("", y.dtype, y.shape) for y in (series, counts, most))
    power = body.apply("select", (done < own).value, body.add(ops.MatMul(), power, power), power)
    loop = ops.Loop((body.finish([(done + 1 < limit).value, power]),), 1, None)
    return g.cast(g.results(loop, g.apply("less", 0, most), series, counts, most)[0], x.dtype)


def _taylor(g: GraphBuilder, x: Node, terms: int) -> Node:
    """By Paterson and Stockmeyer's rule, which is Horner's in the fourth power."""
    powers = [identity(g, x.shape[-1], x.shape[-1], x.dtype), x]
    for _ in range(3):
        powers.append(g.add(ops.MatMul(), powers[-1], x))

    def from_term(first: int) -> Term:
        parts = [g.term(y) * (1 / math.factorial(first + n)) for n, y in enumerate(powers[:4])]
        if first + 4 < terms:
            parts.append(g.term(g.add(ops.MatMul(), from_term(first + 4).value, powers[4])))
        return sum(parts[-2::-1], parts[-1])

    result: Node = from_term(0).value
    return result
