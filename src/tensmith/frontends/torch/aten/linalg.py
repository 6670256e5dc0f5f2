"""Linear algebra: PyTorch's conventions and errors, around the formulas of `graph/linalg.py`."""

from typing import Any

import numpy as np

from tensmith.core.dtypes import FLOAT64, INT32, INT64
from tensmith.core.symbolic import maximum, minimum
from tensmith.core.terms import Term
from tensmith.frontends.torch.aten.table import Builder, imports
from tensmith.frontends.torch.problems import Unsupported
from tensmith.graph import linalg
from tensmith.graph.ir import Node
from tensmith.graph.linalg import HouseholderQR, PivotedLU

SINGULAR = "the matrix is singular"
INDEFINITE = "the matrix is not positive-definite"


def _transposed_if(g: Builder, flag: bool, x: Node) -> Node:
    return linalg.transposed(g, x) if flag else x


def square(g: Builder, x: Node) -> Node:
    return g.fitted(x, (*x.shape[:-1], x.shape[-2]))


def info_of(g: Builder, info: Term, checks: bool, reason: str) -> Node:
    if checks:
        g.insist(info.equals(0).value, reason)
    return g.cast(info.value, INT32)


# Triangles


@imports("linalg_solve_triangular")
def _solve_triangular(g: Builder, t: Node, x: Node, upper: bool, left: bool, unit: bool) -> Node:
    t, x = (_transposed_if(g, not left, y) for y in (square(g, t), x))
    return _transposed_if(g, not left, linalg.solve_triangular(g, t, x, upper == left, unit))


@imports("triangular_solve")
def _triangular_solve(
    g: Builder, x: Node, t: Node, upper: bool, transposes: bool, unit: bool
) -> list[Node]:
    result = _solve_triangular(
        g, _transposed_if(g, transposes, t), x, upper != transposes, True, unit
    )
    return [result, g.broadcast(t, (*result.shape[:-2], *t.shape[-2:]))]


@imports("linalg_cholesky_ex")
def _cholesky_ex(g: Builder, x: Node, upper: bool, checks: bool) -> list[Node]:
    factor, info = linalg.cholesky(g, _transposed_if(g, upper, square(g, x)))
    return [_transposed_if(g, upper, factor), info_of(g, info, checks, INDEFINITE)]


imports("cholesky")(lambda g, x, upper: _cholesky_ex(g, x, upper, True)[0])


@imports("cholesky_solve")
def _cholesky_solve(g: Builder, x: Node, factor: Node, upper: bool) -> Node:
    return linalg.cholesky_solve(g, _transposed_if(g, upper, square(g, factor)), x)


@imports("cholesky_inverse")
def _cholesky_inverse(g: Builder, factor: Node, upper: bool) -> Node:
    g.insist(g.apply("not_equal", linalg.diagonal(g, factor), 0), SINGULAR)
    size = factor.shape[-2]
    return _cholesky_solve(g, linalg.identity(g, size, size, g.dtype), factor, upper)


# LU


def _factorise(g: Builder, x: Node, pivots: bool) -> PivotedLU:
    if not pivots:
        raise Unsupported("LU without pivoting is not implemented on the CPU")
    return PivotedLU.of(g, x)


def _packed(g: Builder, lu: PivotedLU, checks: bool) -> list[Node]:
    pivots = g.cast(g.apply("add", lu.swaps, 1), INT32)
    return [lu.factors, pivots, info_of(g, lu.first_zero_pivot(), checks, SINGULAR)]


def _given(g: Builder, factors: Node, pivots: Node) -> PivotedLU:
    shape = (*factors.shape[:-2], minimum(*factors.shape[-2:]))
    if pivots.rank != len(shape):
        raise Unsupported("each matrix needs a row of pivots")
    for given, wanted in zip(pivots.shape, shape, strict=True):
        if given != wanted:
            g.insist(g.t(given, INT64).equals(wanted).value, "each step needs a pivot")
    swaps = g.t(g.fitted(pivots, shape), INT64) - 1
    is_row = (swaps >= 0) & (swaps < factors.shape[-2])
    g.insist(is_row.value, "a pivot is not between 1 and the number of rows")
    return PivotedLU(g, factors, swaps.value)


def _triangles(g: Builder, x: Node) -> list[Node]:
    (rows, columns), steps = x.shape[-2:], minimum(*x.shape[-2:])
    lower, upper = linalg.corner(g, x, rows, steps), linalg.corner(g, x, steps, columns)
    return [linalg.unit_lower_triangle(g, lower), linalg.upper_triangle(g, upper)]


@imports("linalg_lu_factor_ex")
def _lu_factor(g: Builder, x: Node, pivots: bool, checks: bool) -> list[Node]:
    return _packed(g, _factorise(g, x, pivots), checks)


@imports("linalg_lu")
def _lu(g: Builder, x: Node, pivots: bool) -> list[Node]:
    lu = _factorise(g, x, pivots)
    return [lu.permutation(), *_triangles(g, lu.factors)]


@imports("lu_unpack")
def _lu_unpack(g: Builder, x: Node, pivots: Node, with_data: bool, with_pivots: bool) -> list[Node]:
    nothing = g.full((0,), 0, g.dtype)
    permutation = _given(g, x, pivots).permutation() if with_pivots else nothing
    return [permutation, *(_triangles(g, x) if with_data else [nothing] * 2)]


def _solved(g: Builder, lu: PivotedLU, x: Node, left: bool, adjoint: bool) -> Node:
    solve = lu.solve if left != adjoint else lu.solve_transposed
    return _transposed_if(g, not left, solve(_transposed_if(g, not left, x)))


@imports("linalg_lu_solve")
def _lu_solve(g: Builder, factors: Node, pivots: Node, x: Node, left: bool, adjoint: bool) -> Node:
    return _solved(g, _given(g, square(g, factors), pivots), x, left, adjoint)


@imports("_linalg_solve_ex")
def _solve(g: Builder, a: Node, x: Node, left: bool, checks: bool) -> list[Node]:
    lu, is_vector = PivotedLU.of(g, square(g, a)), len(g.shape) < a.rank
    result = _solved(g, lu, linalg.as_column(g, x) if is_vector else x, left, False)
    return [g.reshape(result, result.shape[:-1]) if is_vector else result, *_packed(g, lu, checks)]


@imports("linalg_inv_ex")
def _inverse(g: Builder, x: Node, checks: bool) -> list[Node]:
    lu = PivotedLU.of(g, square(g, x))
    return [lu.inverse(), info_of(g, lu.first_zero_pivot(), checks, SINGULAR)]


def _for_determinant(g: Builder, x: Node, factors: int) -> PivotedLU:
    """A backward pass expects the factors of a contiguous matrix's transpose, as eager gives."""
    return PivotedLU.of(
        g, _transposed_if(g, factors in g.wanted and g.examples[0].is_contiguous(), x)
    )


@imports("_linalg_det")
def _determinant(g: Builder, x: Node) -> list[Node]:
    lu = _for_determinant(g, x, 1)
    return [lu.determinant(), *_packed(g, lu, False)[:2]]


@imports("_linalg_slogdet")
def _log_determinant(g: Builder, x: Node) -> list[Node]:
    lu = _for_determinant(g, x, 2)
    return [*lu.log_determinant(), *_packed(g, lu, False)[:2]]


# QR


@imports("geqrf")
def _geqrf(g: Builder, x: Node) -> list[Node]:
    qr = HouseholderQR.of(g, x)
    return [g.operand(qr.factors), g.operand(qr.taus)]


@imports("linalg_qr")
def _qr(g: Builder, x: Node, mode: str) -> list[Node]:
    qr, count = (
        HouseholderQR.of(g, x),
        x.shape[-2] if mode == "complete" else minimum(*x.shape[-2:]),
    )
    return [
        g.full((0,), 0, g.dtype) if mode == "r" else g.operand(qr.q(count)),
        g.operand(qr.r(count)),
    ]


@imports("linalg_householder_product")
def _householder_product(g: Builder, reflectors: Node, taus: Node) -> Node:
    return g.operand(HouseholderQR(g, reflectors, taus).q(reflectors.shape[-1]))


@imports("ormqr")
def _ormqr(g: Builder, reflectors: Node, taus: Node, x: Node, left: bool, transposes: bool) -> Node:
    qr = HouseholderQR(g, reflectors, taus)
    product = qr.q_times(_transposed_if(g, not left, x), transposes == left)
    return g.operand(_transposed_if(g, not left, product))


# Spectra


def _refuse_nan(g: Builder, x: Node) -> None:
    g.insist(g.apply("equal", x, x), "the matrix holds a NaN")


@imports("_linalg_eigh")
def _eigh(g: Builder, x: Node, triangle: str, with_vectors: bool) -> list[Node]:
    x = _transposed_if(g, triangle.upper() == "U", square(g, x))
    return linalg.eigh(g, x, with_vectors and 1 in g.wanted)


@imports("_linalg_svd")
def _svd(g: Builder, x: Node, full: bool, with_vectors: bool, *_: Any) -> list[Node | None]:
    _refuse_nan(g, x)
    if with_vectors and {0, 2} & set(g.wanted):
        u, values, v = linalg.svd(g, x, full)
        return [u, values, linalg.transposed(g, v)]
    nothing = None if with_vectors else g.full((0,), 0, g.dtype)
    return [nothing, linalg.singular_values(g, x), nothing]


@imports("linalg_pinv.atol_rtol_tensor")
def _pinv(
    g: Builder, x: Node, absolute: Node | None, relative: Node | None, hermitian: bool
) -> Node:
    absolute = absolute or g.literal(0, FLOAT64)
    if relative is None:
        usual = g.t(maximum(*x.shape[-2:]), FLOAT64) * float(np.finfo(g.dtype).eps)
        relative = (g.t(absolute, FLOAT64) > 0).pick(0, usual).value
    if not hermitian:
        _refuse_nan(g, x)
    return linalg.pseudoinverse(g, square(g, x) if hermitian else x, hermitian, absolute, relative)


@imports("linalg_matrix_exp")
def _exponential(g: Builder, x: Node) -> Node:
    return linalg.exponential(g, square(g, x))
