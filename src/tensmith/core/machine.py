"""What scheduling and the kernels need to know about a CPU."""

from dataclasses import dataclass

from tensmith.core.dtypes import BFLOAT16, INT8, INT16, UINT8, DType

# The dot product of packed 32-bit words, for each type of activation.
DOTS = {UINT8: "dot_u8", INT8: "dot_s8", INT16: "dot_s16", BFLOAT16: "dot_bf16"}
# Functions that kernels can do without.
EXTRAS = (
    *("maximum", "minimum", "scale", "nearest", "to_bf16", "to_half"),  # of float32
    *("saturate", "with_byte_1", "with_byte_2", "with_byte_3", "low_half"),
    *("from_half", "dot_s8_symmetric", "dot_s16"),
)


@dataclass(frozen=True)
class Machine:
    lanes: int  # of float32 in a vector register
    registers: int  # vector registers
    cache_bytes: int  # of the largest cache that a core has to itself
    threads: int = 1  # expected at run time; any other number gives the same results
    dots: frozenset[str] = frozenset()  # the dot products that take one instruction
    activations: DType = UINT8  # the activation type of its fastest int8 dot product
    extras: frozenset[str] = frozenset()  # those of `EXTRAS` that are instructions
    tile_rank: int = 0  # 0 takes the tile that the cost model ranks best, 1 the next

    @property
    def is_scalar(self) -> bool:
        """Whether it is a microcontroller's core, with no SIMD and no cache to prefetch into."""
        return self.lanes == 1

    def has_dot(self, dtype: DType) -> bool:
        return DOTS[dtype] in self.dots
