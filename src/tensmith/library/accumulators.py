"""How a GEMM's register tile holds its sums, and adds one step of the reduction to them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensmith.core.shapes import Index
from tensmith.core.symbolic import Size
from tensmith.kernel.builder import KernelBuilder
from tensmith.kernel.ir import Register
from tensmith.library.arithmetic import Arithmetic

_HALVES = (0, 1, 4, 5), (2, 3, 6, 7)  # of two vectors of four lanes, joined
_ZIPS = (0, 4, 1, 5), (2, 6, 3, 7)


@dataclass
class RowSums:
    """A register holds neighbouring columns of one row, whose left operand is broadcast."""

    k: KernelBuilder
    arithmetic: Arithmetic
    left: Callable[[Size, Index, int], Register]
    right: Callable[[Index, Size], Register]
    rows: Sequence[Size]
    columns: Sequence[Size]  # the first of each vector
    firsts: Sequence[Register]  # what each vector of sums starts from

    def __post_init__(self) -> None:
        self.totals = [[self.k.variable(x, vector=True) for x in self.firsts] for _ in self.rows]

    def add(self, step: Index) -> None:
        k, arithmetic = self.k, self.arithmetic
        loaded = [self.right(step, column + k.lane()) for column in self.columns]
        for part in range(arithmetic.parts):
            rights = [arithmetic.weights(k, x, part) for x in loaded]
            for row, totals in zip(self.rows, self.totals, strict=True):
                left = self.left(row, step, part)
                for total, right in zip(totals, rights, strict=True):
                    k.assign(total, arithmetic.add(k, left, right, total))

    def sums(self) -> Sequence[Sequence[Register]]:
        return self.totals


class BlockSums(RowSums):
    """A register holds two columns of two rows, as Arm's matrix instructions want.

    Those take two steps at once. The weights of both are zipped, so they keep the common format.
    """

    def __post_init__(self) -> None:
        k = self.k
        firsts = [self._vector(x) for x in self.firsts]
        blocks = [k.shuffle(x, x, picks) for x in firsts for picks in _HALVES]
        self.totals = [[k.variable(x, vector=True) for x in blocks] for _ in self.rows[::2]]
        self.earlier: Index | None = None

    def add(self, step: Index) -> None:
        if self.earlier is None:
            self.earlier = step
            return
        k, instruction = self.k, self.arithmetic.block_product(self.k.machine)
        assert instruction is not None
        steps, self.earlier = (self.earlier, step), None
        both = (*step[:-1], steps[0][-1] + k.lane(2))
        words = [self._vector(self.left(row, both, 0)) for row in self.rows]
        pairs = zip(words[::2], [*words[1::2], words[-1]], strict=False)  # An odd row is repeated.
        lefts = [k.shuffle(upper, lower, _HALVES[0]) for upper, lower in pairs]
        for number, column in enumerate(self.columns):
            first, second = (self._vector(self.right(x, column + k.lane())) for x in steps)
            for half, picks in enumerate(_ZIPS):
                right = k.shuffle(first, second, picks)
                for left, totals in zip(lefts, self.totals, strict=True):
                    total = totals[2 * number + half]
                    k.assign(total, k.apply(instruction, left, right, total))

    def sums(self) -> Sequence[Sequence[Register]]:
        return [
            [self.k.shuffle(*x, picks) for x in zip(totals[::2], totals[1::2], strict=True)]
            for totals in self.totals
            for picks in _HALVES
        ][: len(self.rows)]

    def _vector(self, x: Register) -> Register:
        return x if x.vector else self.k.variable(x, vector=True)
