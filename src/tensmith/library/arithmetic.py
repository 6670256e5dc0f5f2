"""The multiply-accumulate step of a GEMM, in each precision."""

from dataclasses import dataclass

from tensmith.core.dtypes import BFLOAT16, FLOAT32, INT16, INT32, DType
from tensmith.core.machine import DOTS, Machine
from tensmith.graph import ops
from tensmith.graph.ir import Node
from tensmith.kernel.builder import KernelBuilder
from tensmith.kernel.ir import Register
from tensmith.library import maths
from tensmith.library.maths.narrow import from_word
from tensmith.library.tiles import StepCost


@dataclass(frozen=True)
class Arithmetic:
    """Narrow weights go a 32-bit word a step: by one dot product, or widened to floats."""

    dtype: DType = FLOAT32  # of the sums
    narrow: ops.Narrow | None = None

    @staticmethod
    def of(product: Node) -> "Arithmetic":
        assert isinstance(product.op, ops.PACKED)
        return Arithmetic(product.dtype, product.op.narrow)

    @property
    def parts(self) -> int:
        return self.narrow.steps if self.narrow and self.narrow.left == FLOAT32 else 1

    def weights(self, k: KernelBuilder, loaded: Register, part: int) -> Register:
        if self.narrow is None or self.parts == 1:
            return loaded
        result: Register = from_word(k, maths.term(k, loaded), self.narrow.right, part).value
        return result

    def add(self, k: KernelBuilder, left: Register, right: Register, total: Register) -> Register:
        if self.narrow is None or self.parts > 1:
            return maths.multiply_add(k, left, right, total)
        by_pairs = self.narrow.pairs_fit and not k.machine.has_dot(self.narrow.left)
        return k.apply(DOTS[self.narrow.left] + "_pairs" * by_pairs, left, right, total)

    def block_product(self, machine: Machine) -> str | None:
        """The instruction for two rows, two columns and two steps at once, if there is one."""
        name = self.narrow and self.narrow.left in DOTS and f"{DOTS[self.narrow.left]}_block"
        return name if name and name in machine.dots else None

    def cost(self, machine: Machine) -> StepCost:
        narrow = self.narrow
        if narrow is None:  # A vector of another type may take two registers, and products more.
            return StepCost(spare=0 if self.dtype == FLOAT32 else machine.registers * 2 // 3)
        if self.parts > 1:
            return StepCost(
                widening=1 if narrow.right == BFLOAT16 else 4,
                copies=2,
                spare=1 + 2 * (narrow.right != BFLOAT16),
            )
        if narrow.left == INT16:
            return StepCost(each=2, spare=1)
        if machine.has_dot(narrow.left):  # A scalar core takes a word as two pairs of halves.
            by_halves = StepCost(2, 3, copies=2, spare=1, broadcasting=3)
            return by_halves if machine.is_scalar else StepCost()
        return StepCost(each=3, spare=2) if narrow.pairs_fit else StepCost(4, 3, copies=2, spare=4)


HALVES = Arithmetic(INT32, ops.Narrow(INT16, INT16))
