"""Threefry-2x32 with 20 rounds, a counter-based generator: a keyed bijection of two 32-bit words.

It is from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011). Unlike Philox, it
needs no high half of a product, which some vector units lack.
"""

from collections.abc import Callable
from typing import Any, TypeVar

Word = TypeVar("Word", bound=Any)  # int32s that wrap: arrays or terms

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA
_GROUPS = 5  # of four rounds


def threefry(
    rotate_left: Callable[[Word, int], Word], key: tuple[Word, Word], counter: tuple[Word, Word]
) -> tuple[Word, Word]:
    subkeys = (*key, key[0] ^ key[1] ^ _PARITY)
    x, y = counter[0] + key[0], counter[1] + key[1]
    for group in range(1, _GROUPS + 1):
        for bits in _ROTATIONS[(group - 1) % 2]:
            x = x + y
            y = rotate_left(y, bits) ^ x
        x, y = x + subkeys[group % 3], y + (subkeys[(group + 1) % 3] + group)
    return x, y
