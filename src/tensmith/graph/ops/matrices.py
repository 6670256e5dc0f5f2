"""Factorisations and solvers. Each treats every matrix of a batch alone, and none of them fails.

`graph/linalg.py` unpacks their results, and builds the rest of linear algebra on them.
"""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from tensmith.core.dtypes import FLOAT64, FLOATS, INT64, Array
from tensmith.core.symbolic import Size, maximum, minimum
from tensmith.graph.ir import Op, Resolve, TensorType, require


class MatrixOp(Op):
    """Its operands are matrices of one type, with the same leading axes and number of rows."""

    def infer(self, *operands: TensorType) -> TensorType:
        x = operands[0]
        require(x.dtype in FLOATS and len(x.shape) >= 2, "it takes matrices of floats")
        agree = all((y.dtype, y.shape[:-1]) == (x.dtype, x.shape[:-1]) for y in operands)
        require(agree, "the operands may differ only in their number of columns")
        return TensorType(x.dtype, (*x.shape[:-2], *self.extents(*x.shape[-2:])))

    def extents(self, rows: Size, columns: Size) -> tuple[Size, Size]:
        """Of a result, given those of a first operand."""
        return rows, columns

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        x = operands[0]
        result = np.zeros((*x.shape[:-2], *map(resolve, self.extents(*x.shape[-2:]))), x.dtype)
        with np.errstate(all="ignore"):
            for index in np.ndindex(x.shape[:-2] if x.size else (0,)):
                result[index] = self.evaluate_one(*(np.array(y[index]) for y in operands))
        return result

    @abstractmethod
    def evaluate_one(self, x: Array, /, *others: Array) -> Array:
        """The meaning for one matrix of each operand. They are copies, which it may change."""


@dataclass(frozen=True)
class LU(MatrixOp):
    """Gaussian elimination with partial pivoting, packed as by LAPACK's getrf.

    A further row has the number of the row that each step swapped in, counted from 0.
    """

    def extents(self, rows: Size, columns: Size) -> tuple[Size, Size]:
        return rows + 1, columns

    def evaluate_one(self, x: Array, /, *others: Array) -> Array:
        swaps = np.zeros_like(x[0])
        for j in range(min(x.shape)):
            swaps[j] = best = j + int(np.abs(x[j:, j]).argmax())
            x[[j, best]] = x[[best, j]]
            x[j + 1 :, j] /= x[j, j] or 1
            x[j + 1 :, j + 1 :] -= np.outer(x[j + 1 :, j].astype(FLOAT64), x[j, j + 1 :])
        return np.vstack([x, swaps])

    def flops(self, result: TensorType, *operands: TensorType) -> Size:
        return 2 * _elimination(operands[0])


@dataclass(frozen=True)
class Cholesky(MatrixOp):
    """The lower factor of a symmetric matrix, of which only the lower triangle counts.

    The first element of the diagonal that is not positive shows where it has none.
    """

    def evaluate_one(self, x: Array, /, *others: Array) -> Array:
        for j in range(len(x)):
            x[j:, j] -= x[j:, :j].astype(FLOAT64) @ x[j, :j]
            root = np.sqrt(x[j, j])
            x[j + 1 :, j] /= root
            x[j, j] = root if root > 0 else x[j, j]
        return np.tril(x)

    def flops(self, result: TensorType, *operands: TensorType) -> Size:
        return _elimination(operands[0])


@dataclass(frozen=True)
class TriangularSolve(MatrixOp):
    """`inverse(triangle) @ x`, for the operands x and a square of which one triangle counts."""

    upper: bool
    unit: bool  # whether ones stand in for the diagonal

    def evaluate_one(self, x: Array, /, *others: Array) -> Array:
        order = slice(None, None, -1 if self.upper else 1)
        x, triangle = x[order], others[0][order, order]
        for i in range(len(x)):
            x[i] -= triangle[i, :i].astype(FLOAT64) @ x[:i]
            x[i] /= 1 if self.unit else triangle[i, i]
        return x[order]

    def flops(self, result: TensorType, *operands: TensorType) -> Size:
        return result.size * result.shape[-2]


@dataclass(frozen=True)
class Householder(MatrixOp):
    """The QR factorisation, packed as by LAPACK's geqrf. A further row has each reflector's tau."""

    def extents(self, rows: Size, columns: Size) -> tuple[Size, Size]:
        return rows + 1, columns

    def evaluate_one(self, x: Array, /, *others: Array) -> Array:
        taus = np.zeros_like(x[0])
        for j in range(min(x.shape)):
            if x[j + 1 :, j].any():
                scale = np.abs(x[j:, j]).max()
                column = x[j:, j] / scale
                alpha, beta = column[0], np.linalg.norm(column) * (1 if column[0] < 0 else -1)
                x[j:, j] = column / (alpha - beta)
                x[j, j], taus[j] = beta * scale, (beta - alpha) / beta
                _reflect(x[j:, j + 1 :], x[j + 1 :, j], taus[j])
        return np.vstack([x, taus])

    def flops(self, result: TensorType, *operands: TensorType) -> Size:
        return 4 * _elimination(operands[0])


@dataclass(frozen=True)
class Reflect(MatrixOp):
    """`Q @ x`, for the operands x and the reflectors that Q is the product of.

    Each is a column below the diagonal, as in `Householder`, and has its tau on the diagonal.
    """

    transposed: bool

    def evaluate_one(self, x: Array, /, *others: Array) -> Array:
        (reflectors,) = others
        for j in range(min(reflectors.shape))[:: 1 if self.transposed else -1]:
            _reflect(x[j:], reflectors[j + 1 :, j], reflectors[j, j])
        return x

    def flops(self, result: TensorType, *operands: TensorType) -> Size:
        return 4 * result.shape[-1] * operands[1].size


@dataclass(frozen=True)
class Diagonalise(MatrixOp):
    """The eigenvalues of a symmetric matrix, or the singular values of any other square one.

    Each row has a value, and then its eigenvector, or its left and right singular vectors. The
    order of the rows, and the signs of the vectors and of singular values, are left open. The
    matrix is float64 and finite, with a largest element near 1.
    """

    symmetric: bool
    with_vectors: bool

    @property
    def bases(self) -> int:
        return (1 if self.symmetric else 2) * self.with_vectors

    def extents(self, rows: Size, columns: Size) -> tuple[Size, Size]:
        return rows, 1 + self.bases * rows

    def evaluate_one(self, x: Array, /, *others: Array) -> Array:
        if self.symmetric:
            values, left = np.linalg.eigh(x)
            right = left.T
        else:
            left, values, right = np.linalg.svd(x)
        return np.hstack([values[:, None], *(left.T, right)[: self.bases]])

    def flops(self, result: TensorType, *operands: TensorType) -> Size:
        """A usual figure, as the number of sweeps depends on the data."""
        return (8 + 24 * self.bases) * _elimination(operands[0])


@dataclass(frozen=True)
class Permutation(Op):
    """The numbers below `length`, after swapping place j with place `swaps[..., j]` for each j.

    The swaps are no more than the numbers, and are clamped to their range.
    """

    length: Size

    def infer(self, *operands: TensorType) -> TensorType:
        (swaps,) = operands
        require(swaps.dtype == INT64 and bool(swaps.shape), "the swaps must be rows of int64")
        return TensorType(INT64, (*swaps.shape[:-1], self.length))

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        (swaps,), length = operands, resolve(self.length)
        order = np.tile(np.arange(length), (*swaps.shape[:-1], 1))
        for (*batch, j), other in np.ndenumerate(swaps.clip(0, length - 1)):
            row = order[tuple(batch)]
            row[[j, other]] = row[[other, j]]
        return order


def _reflect(x: Array, tail: Array, tau: float) -> None:
    vector = np.r_[1, tail]
    x -= np.outer(vector, tau * (vector @ x))


def _elimination(x: TensorType) -> Size:
    """About how many multiply-adds it takes to clear all that is below the diagonals."""
    short, long = minimum(*x.shape[-2:]), maximum(*x.shape[-2:])
    return TensorType(x.dtype, (*x.shape[:-2], short, short, 3 * long - short)).size // 6
