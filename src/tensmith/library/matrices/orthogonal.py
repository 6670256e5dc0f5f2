"""Householder reflections and Jacobi rotations."""

from collections.abc import Callable

from tensmith.core.dtypes import BOOL
from tensmith.core.symbolic import Size, minimum
from tensmith.core.terms import Term
from tensmith.graph import ops
from tensmith.graph.ir import Node
from tensmith.library import maths
from tensmith.library.fused_stage import FusedStage
from tensmith.library.matrices.scratch import Scratch, elements_of, number, strip_task, variable

# Convergence is quadratic, and takes some ten sweeps. More than this only stir rounding errors.
_MOST_SWEEPS = 64
_TOLERANCE = 2.0**-50  # of a product of two rows, beside their own sizes
_NEGLIGIBLE = 2.0**-300  # A row that should be zero may shrink for ever without turning.


def emit_householder(fused: FusedStage, op: ops.Householder, x: Node) -> None:
    k, (rows, columns) = fused.k, x.shape[-2:]
    batch, steps = k.tasks(*x.shape[:-2]), minimum(rows, columns)
    a = Scratch(k, x.dtype, rows, columns)
    a.fill(elements_of(fused, x, batch))
    for j in k.loop(0, steps):
        tau = _make_reflector(a, j)
        fused.write((*batch, rows, j), tau.value)
        for vector in k.loop((j + 1) // a.width, a.vectors):
            taus = (a.distance(vector, j) > 0).pick(tau, 0)
            _reflect(a, a.lanes(vector), j, lambda i, p: a[i, p], taus)
    for i, j in a.places():
        fused.write((*batch, i, j), a[i, j].value)
    for j in k.loop(steps, columns):
        fused.write((*batch, rows, j), a.constant(0).value)


def _make_reflector(a: Scratch, j: Size) -> Term:
    """Turns a column into the reflector that clears it below the diagonal, and gives its tau."""
    k, alpha = a.k, a[j, j]
    peak, tau = (variable(k, a.constant(0)) for _ in range(2))
    for i in k.loop(j + 1, a.rows):
        k.assign(peak.value, peak.call("maximum", abs(a[i, j])).value)
    for _ in k.provided(peak.differs(0).value):
        scale, squares = peak.call("maximum", abs(alpha)), variable(k, a.constant(0))
        for i in k.loop(j, a.rows):
            part = a[i, j] / scale
            k.assign(squares.value, part.call("fma", part, squares).value)
        norm = scale * squares.call("sqrt")
        a[j, j] = beta = alpha.call("sign_bit").pick(norm, -norm)
        k.assign(tau.value, ((beta - alpha) / beta).value)
        for i in k.loop(j + 1, a.rows):
            a[i, j] = a[i, j] / (alpha - beta)
    return tau


def _reflect(
    a: Scratch, lanes: Size, j: Size, reflectors: Callable[[Size, Size], Term], tau: Term
) -> None:
    total = variable(a.k, a[j, lanes])
    for i in a.k.loop(j + 1, a.rows):
        a.k.assign(total.value, reflectors(i, j).call("fma", a[i, lanes], total).value)
    step = total * -tau
    a[j, lanes] = a[j, lanes] + step
    for i in a.k.loop(j + 1, a.rows):
        a[i, lanes] = reflectors(i, j).call("fma", step, a[i, lanes])


def emit_reflect(fused: FusedStage, op: ops.Reflect, x: Node, packed: Node) -> None:
    batch, span, y = strip_task(fused.k, x)
    reflectors, count = elements_of(fused, packed, batch), minimum(*packed.shape[-2:])
    y.fill(elements_of(fused, x, batch), span)
    for step in fused.k.loop(0, count):
        j = step if op.transposed else count - 1 - step
        _reflect(y, y.lanes(0), j, reflectors, reflectors(j, j))
    for i, j in y.places(span):
        fused.write((*batch, i, j), y[i, j - span.start].value)


def emit_jacobi(fused: FusedStage, op: ops.Jacobi, x: Node) -> None:
    """Cyclic and one-sided: only rows are rotated, those of `w = J @ x` and those of J.

    The matrix that this makes diagonal is never stored. It is `w @ w.T`, or for a symmetric x
    `w @ J.T`, whose elements are products of rows.
    """
    k, (rows, columns) = fused.k, x.shape[-2:]
    batch, w = k.tasks(*x.shape[:-2]), Scratch(k, x.dtype, rows, columns)
    w.fill(elements_of(fused, x, batch))
    rotation = Scratch(k, x.dtype, rows, rows)
    rotated = [w, rotation] if op.symmetric or op.with_rotation else [w]
    for identity in rotated[1:]:
        identity.fill(lambda i, j: number(k, j - i).equals(0).to(x.dtype))
    goes_on = k.variable(k.immediate(True, BOOL), False)
    for _ in k.loop(0, _MOST_SWEEPS):
        for _ in k.provided(goes_on):
            k.assign(goes_on, k.immediate(False, BOOL))
            for p in k.loop(0, rows):
                for q in k.loop(p + 1, rows):
                    pp, qq, pq = _products(w, rotation if op.symmetric else w, p, q)
                    size = abs(pp) + abs(qq) if op.symmetric else (pp * qq).call("sqrt")
                    for _ in k.provided((abs(pq) > size * _TOLERANCE + _NEGLIGIBLE).value):
                        k.assign(goes_on, k.immediate(True, BOOL))
                        _rotate(rotated, p, q, (qq - pp) * 0.5, pq)
    for part, start in zip(rotated[: 1 + op.with_rotation], (0, columns), strict=False):
        for i, j in part.places():
            fused.write((*batch, i, start + j), part[i, j].value)


def _products(a: Scratch, b: Scratch, p: Size, q: Size) -> list[Term]:
    """The elements pp, qq and pq of the symmetric part of `a @ b.T`."""
    k, pairs = a.k, [(p, p), (q, q), (p, q), *[(q, p)] * (a is not b)]
    sums = [a.zeros() for _ in pairs]
    for lanes in a.along_row():
        for (i, j), total in zip(pairs, sums, strict=True):
            k.assign(total.value, a[i, lanes].call("fma", b[j, lanes], total).value)
    if a is not b:
        sums[2:] = [(sums[2] + sums[3]) * 0.5]
    return [x.like(maths.across(k, "add", x.value)) if a.width > 1 else x for x in sums]


def _rotate(matrices: list[Scratch], p: Size, q: Size, half_gap: Term, pq: Term) -> None:
    """Clears pq, and leaves the larger of pp and qq first. Sorted rows converge sooner."""
    leg = abs(half_gap) + (half_gap * half_gap + pq * pq).call("sqrt")
    scale, is_sorted = 1 / (leg * leg + pq * pq).call("sqrt"), half_gap <= 0
    cosine, sine = is_sorted.pick(leg, pq) * scale, is_sorted.pick(pq, leg) * scale
    for a in matrices:
        for lanes in a.along_row():
            x, y = a[p, lanes], a[q, lanes]
            a[p, lanes] = cosine.call("fma", x, sine * y)
            a[q, lanes] = cosine.call("fma", y, -sine * x)
