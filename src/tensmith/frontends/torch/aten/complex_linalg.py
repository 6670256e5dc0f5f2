"""Complex linear systems, as real ones of twice the order.

Each element a + bi of a matrix becomes the block [[a, -b], [b, a]], and each of a right-hand side
that block's first column. Products, inverses and Cholesky factors keep this form.
"""

from collections.abc import Sequence
from typing import Any

from tensmith.core.complex import Complex
from tensmith.core.dtypes import PART
from tensmith.core.terms import Term
from tensmith.frontends.torch.aten.complex import imports_complex, joined, split
from tensmith.frontends.torch.aten.linalg import INDEFINITE, SINGULAR, info_of, square
from tensmith.frontends.torch.aten.table import Builder
from tensmith.frontends.torch.problems import Unsupported
from tensmith.graph import linalg
from tensmith.graph.ir import Node
from tensmith.graph.pairs import paired


def _columns(g: Builder, z: Complex) -> Node:
    """[..., 2 * rows, columns], with a row of imaginary parts under each row of real ones."""
    pairs = linalg.transposed(g, paired(g, z))
    *batch, rows, _, columns = pairs.shape
    return g.reshape(pairs, (*batch, 2 * rows, columns))


def _blocks(g: Builder, z: Complex) -> Node:
    pairs = paired(g, Complex(g.term(_columns(g, z)), g.term(_columns(g, z.times_i()))))
    return g.reshape(pairs, (*pairs.shape[:-2], 2 * pairs.shape[-2]))


def _from_columns(g: Builder, x: Node) -> Complex:
    rows = x.shape[-2] // 2
    return Complex(*(g.term(g.slice(x, x.rank - 2, first, rows, 2)) for first in range(2)))


def _transposed_if(g: Builder, flag: bool, z: Complex) -> Complex:
    return Complex(*(g.term(linalg.transposed(g, x.value)) for x in z.parts)) if flag else z


def _hermitian(g: Builder, x: Node, upper: bool) -> Node:
    """As in LAPACK, the imaginary parts on the diagonal do not count."""
    z = _transposed_if(g, upper, split(g, square(g, x), PART[x.dtype]))
    is_diagonal = g.term(linalg.identity(g, x.shape[-2], x.shape[-2], PART[x.dtype])).equals(1)
    return _blocks(g, Complex(z.real, is_diagonal.pick(0, z.imag)))


def _info(g: Builder, info: Term, checks: bool, reason: str) -> Node:
    return info_of(g, (info + 1) >> 1, checks, reason)


def _solved(g: Builder, a: Complex, x: Complex, checks: bool) -> tuple[Complex, Node]:
    lu = linalg.PivotedLU.of(g, _blocks(g, a))
    info = _info(g, lu.first_zero_pivot(), checks, SINGULAR)
    return _from_columns(g, lu.solve(_columns(g, x))), info


def _refuse_results(g: Builder, numbers: Sequence[int], what: str) -> None:
    if set(numbers) & set(g.wanted):
        raise Unsupported(f"{what} are not supported for complex numbers")


@imports_complex("_linalg_solve_ex")
def _solve(g: Builder, a: Node, x: Node, left: bool, checks: bool) -> list[Node | None]:
    _refuse_results(g, (1, 2), "the LU factors")
    is_vector = len(g.shape) < a.rank
    sides = (square(g, a), linalg.as_column(g, x) if is_vector else x)
    matrix, columns = (_transposed_if(g, not left, split(g, y)) for y in sides)
    solution, info = _solved(g, matrix, columns, checks)
    parts = (y.value for y in _transposed_if(g, not left, solution).parts)
    solution = Complex(*(g.term(g.reshape(y, y.shape[:-1]) if is_vector else y) for y in parts))
    return [joined(g, solution), None, None, info]


@imports_complex("linalg_inv_ex")
def _inverse(g: Builder, x: Node, checks: bool) -> list[Node]:
    identity = linalg.identity(g, x.shape[-2], x.shape[-2], PART[x.dtype])
    inverse, info = _solved(g, split(g, square(g, x)), split(g, identity), checks)
    return [joined(g, inverse), info]


@imports_complex("linalg_cholesky_ex")
def _cholesky(g: Builder, x: Node, upper: bool, checks: bool) -> list[Node]:
    blocks, info = linalg.cholesky(g, _hermitian(g, x, upper))
    factor = _from_columns(g, g.slice(blocks, x.rank - 1, 0, x.shape[-2], 2))
    return [joined(g, _transposed_if(g, upper, factor)), _info(g, info, checks, INDEFINITE)]


@imports_complex("_linalg_eigh")
def _eigenvalues(g: Builder, x: Node, triangle: str, *_: Any) -> list[Node | None]:
    """The real form has each of them twice."""
    _refuse_results(g, (1,), "eigenvectors")
    (values,) = linalg.eigh(g, _hermitian(g, x, triangle.upper() == "U"), with_vectors=False)
    return [g.slice(values, values.rank - 1, 0, x.shape[-2], 2), None]
