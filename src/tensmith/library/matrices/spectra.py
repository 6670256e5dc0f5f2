"""Eigenvalues and singular values, by the QR algorithm with implicit shifts.

Reflections make a symmetric matrix tridiagonal, and any other bidiagonal. Sweeps of rotations then
shrink what lies beside the diagonal, and the band splits wherever that becomes negligible.
"""

from collections.abc import Sequence

from tensmith.core.dtypes import INT32
from tensmith.core.symbolic import Size
from tensmith.core.terms import Term
from tensmith.graph import ops
from tensmith.graph.ir import Node
from tensmith.library.fused_stage import FusedStage
from tensmith.library.matrices.reflections import Reflector
from tensmith.library.matrices.scratch import Scratch, elements_of, number, variable

_MOST_STEPS = 32  # for each value, of which it takes about three
_EPSILON = 2.0**-53
_NEGLIGIBLE = 2.0**-200  # beside a largest element near 1. Its fourth power does not underflow.


def emit_diagonalise(fused: FusedStage, op: ops.Diagonalise, x: Node) -> None:
    k, size = fused.k, x.shape[-1]
    batch, a = k.tasks(*x.shape[:-2]), Scratch(k, x.dtype, size, size)
    a.fill(elements_of(fused, x, batch))
    bases = [Scratch(k, x.dtype, size, size) for _ in range(op.bases)]
    for basis in bases:
        basis.fill(lambda i, j: number(k, j - i).to(INT32).equals(0).to(x.dtype))
    band = _Band(a, op.symmetric, bases)
    for j in k.loop(0, size):
        band.reduce(j)
    converges = band.iterate()
    k.check((~converges).value, f"{fused.stage.root.origins[0]}: the algorithm did not converge")
    for i in k.loop(0, size):
        fused.write((*batch, i, 0), band.d[i, 0].value)
    for side, basis in enumerate(bases):
        for i, j in basis.places():
            fused.write((*batch, i, 1 + side * size + j), basis[i, j].value)


class _Band:
    """The diagonal is d. Between its places i - 1 and i lies e[i], which is 0 at both ends."""

    def __init__(self, a: Scratch, symmetric: bool, bases: Sequence[Scratch]) -> None:
        self.k, self.a, self.size, self.symmetric = a.k, a, a.rows, symmetric
        self.left, self.right = bases[:1], bases[1:]  # each empty if it is not wanted
        self.d, self.e = (Scratch(a.k, a.dtype, a.rows + 1, 1) for _ in range(2))
        self.v = Scratch(a.k, a.dtype, 1, a.rows, a.width)
        self.v.clear_padding(a.rows)
        self.e[0, 0] = self.e[a.rows, 0] = a.constant(0)

    def reduce(self, j: Size) -> None:
        """Clears all of a column, and of a row, that is outside the band."""
        a, v = self.a, self.v
        if self.symmetric:
            self.d[j, 0] = a[j, j]
        else:
            reflector, self.d[j, 0] = Reflector.clearing(v, lambda i: a[i, j], j)
            self._reflect(reflector, j, self.left, with_matrix=True)
        for _ in self.k.when(self.size - 1 - j):
            reflector, self.e[j + 1, 0] = Reflector.clearing(v, lambda i: a[j, i], j + 1)
            self._reflect(reflector, j, self.left if self.symmetric else self.right, self.symmetric)
            reflector.apply_to_rows(a, v)

    def _reflect(self, by: Reflector, j: Size, bases: Sequence[Scratch], with_matrix: bool) -> None:
        if with_matrix:
            by.apply_to_columns(self.a, j + 1)
        for basis in bases:
            by.apply_to_columns(basis)

    def iterate(self) -> Term:
        """Each step sweeps the last block that has not split, or drops it if it is one value."""
        k, d, e = self.k, self.d, self.e
        end = variable(k, number(k, self.size - 1))
        for step in k.loop(0, _MOST_STEPS * self.size):
            for _ in k.provided((end > 0).value):
                last, start = k.to_index(end.value, self.size, None), variable(k, number(k, 0))
                # Small values keep their relative accuracy, unless that takes too long.
                is_late = number(k, 2 * step - _MOST_STEPS * self.size) > 0
                floor = is_late.pick(d.constant(8 * _EPSILON), _NEGLIGIBLE)
                for i in k.loop(1, last + 1):
                    splits = abs(e[i, 0]) <= (abs(d[i - 1, 0]) + abs(d[i, 0])) * _EPSILON + floor
                    e[i, 0] = splits.pick(0, e[i, 0])
                    k.assign(start.value, splits.pick(number(k, i), start).value)
                first = k.to_index(start.value, self.size, None)
                k.assign(end.value, start.equals(end).pick(end - 1, end).value)
                for _ in k.when(last - first):
                    (self._sweep_symmetric if self.symmetric else self._sweep)(first, last)
                    e[first, 0] = d.constant(0)
        return end <= 0

    def _sweep_symmetric(self, first: Size, last: Size) -> None:
        k, d, e = self.k, self.d, self.e
        shift = _wilkinson(d[last - 1, 0], d[last, 0], e[last, 0])
        x, bulge = variable(k, d[first, 0] - shift), variable(k, e[first + 1, 0])
        for i in k.loop(first, last):
            turn, p, q, between = _Givens(x, bulge), d[i, 0], d[i + 1, 0], e[i + 1, 0]
            e[i, 0], moved = turn.length, turn.sine * (q - p) + 2 * turn.cosine * between
            d[i, 0], d[i + 1, 0] = p + turn.sine * moved, q - turn.sine * moved
            e[i + 1, 0] = turn.cosine * moved - between
            self._chase(turn, i, x, bulge)

    def _sweep(self, first: Size, last: Size) -> None:
        """The same for the product of the band's transpose and the band, which is never formed."""
        k, d, e = self.k, self.d, self.e
        least, most = (variable(k, abs(d[last, 0])) for _ in range(2))
        for i in k.loop(first, last):
            k.assign(least.value, least.call("at_most", abs(d[i, 0])).value)
            k.assign(most.value, most.call("at_least", abs(d[i, 0])).value)
        squares = (d[i, 0] * d[i, 0] + e[i, 0] * e[i, 0] for i in (last - 1, last))
        shift, head = _wilkinson(*squares, d[last - 1, 0] * e[last, 0]), d[first, 0]
        # A shift cannot pass a zero on the diagonal. Without one, the zero sinks to the end.
        shifted = (least > most * _EPSILON + _NEGLIGIBLE).pick(head - shift / head, head)
        x, bulge = variable(k, shifted), variable(k, e[first + 1, 0])
        for i in k.loop(first, last):
            turn = _Givens(x, bulge)
            e[i, 0], (p, between), q = turn.length, turn.of(d[i, 0], e[i + 1, 0]), d[i + 1, 0]
            turn.apply_to_rows(self.right, i)
            q, turn = turn.cosine * q, _Givens(p, turn.sine * q)
            d[i, 0], (e[i + 1, 0], d[i + 1, 0]) = turn.length, turn.of(between, q)
            self._chase(turn, i, x, bulge)

    def _chase(self, turn: "_Givens", i: Size, x: Term, bulge: Term) -> None:
        """A rotation of two rows leaves a bulge outside the band, which the next one clears."""
        self.k.assign(x.value, self.e[i + 1, 0].value)
        self.k.assign(bulge.value, (turn.sine * self.e[i + 2, 0]).value)
        self.e[i + 2, 0] = turn.cosine * self.e[i + 2, 0]
        turn.apply_to_rows(self.left, i)


def _wilkinson(p: Term, q: Term, between: Term) -> Term:
    """The eigenvalue of a symmetric 2x2 matrix that is nearer to q."""
    half, square = (p - q) * 0.5, between * between
    root = (half * half + square).call("sqrt").call("at_least", _NEGLIGIBLE**2)
    return q - square / (half + (half < 0).pick(-root, root))


class _Givens:
    """The rotation that takes (x, y) to (length, 0)."""

    def __init__(self, x: Term, y: Term) -> None:
        length = (x * x + y * y).call("sqrt")
        turns = length > _NEGLIGIBLE**2  # Below that, the squares may have underflowed.
        self.cosine, self.sine = turns.pick(x / length, 1), turns.pick(y / length, 0)
        self.length = turns.pick(length, x)

    def of(self, x: Term, y: Term) -> tuple[Term, Term]:
        return self.cosine.call("fma", x, self.sine * y), self.cosine.call("fma", y, -self.sine * x)

    def apply_to_rows(self, matrices: Sequence[Scratch], i: Size) -> None:
        for a in matrices:
            for lanes in a.along_row():
                a[i, lanes], a[i + 1, lanes] = self.of(a[i, lanes], a[i + 1, lanes])
