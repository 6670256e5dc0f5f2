"""Detects changed dicts, objects and tensors by comparing the words of memory that describe them.

Asking a model's thousand objects whether they have changed takes up to a millisecond once a call
has pushed them out of the cache, for each question waits for memory. A gather of the words waits
for many at once. Where they lie is not assumed: it is found, and tried, on objects made for the
purpose. In a Python or a PyTorch where that fails, the callers ask the objects.
"""

import functools
import types
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, UntypedStorage, nn

from tensmith.core.dtypes import Array
from tensmith.frontends.torch import internals

_WORD, _LINE, _PAGE = 8, 64, 4096
# The least sizes, in words, of PyTorch's TensorImpl, StorageImpl and VersionCounter.
_BODY, _STORAGE, _COUNTER = 22, 6, 3
_HOLDERS = 1  # the word with the reference count, in the first two
_INLINE_AXES = 5  # A TensorImpl with more keeps its sizes and strides elsewhere.
_MANAGED_DICT, _DICT_POINTER = 1 << 4, -3  # a flag of types, and a word before their instances


class _AddressSpace:
    """The whole address space as an array, but for the first word: none can start at 0."""

    __array_interface__: ClassVar = {
        "version": 3,
        "shape": (1 << 54,),
        "typestr": "=u8",
        "data": (_WORD, True),
    }


# Only the method is kept, for a debugger that printed the array would crash.
gather = np.asarray(_AddressSpace()).take


def locate(addresses: Iterable[int], words: Iterable[int]) -> Array:
    """The indices at which `gather` finds these words of each of these objects."""
    starts = np.fromiter(addresses, np.int64) // _WORD - 1
    return np.add.outer(starts, np.fromiter(words, np.int64)).ravel()


def fetch_order(indices: Array) -> Array:
    """Orders loads so that misses overlap: a word of each page first, then of each line."""
    rank = np.full(len(indices), 2)
    for level, size in (1, _LINE), (0, _PAGE):
        rank[np.unique((indices + 1) * _WORD // size, return_index=True)[1]] = level
    return np.lexsort((indices, rank))


def _read(address: int, words: Iterable[int]) -> list[int]:
    return list(map(int, gather(locate([address], words))))


def dict_words(table: dict[Any, Any]) -> Sequence[int] | None:
    """The words of a dict that any change to it alters, if this Python has such."""
    if not (counter := _dict_counter()):
        return None
    return [*counter, *_order_words()] if isinstance(table, OrderedDict) and table else counter


def field_words(target: object, values: Iterable[object]) -> Sequence[int] | None:
    """The words that point to an object's class, dict and slots, if all of `values` are there."""
    kind = type(target)
    words = [
        n for n in range(1, kind.__basicsize__ // _WORD) if n * _WORD != kind.__weakrefoffset__
    ]
    words += [_DICT_POINTER] if kind.__flags__ & _MANAGED_DICT else []
    return words if {*map(id, values)} <= {*_read(id(target), words)} else None


@functools.cache
def length_words(kind: type[list[Any] | set[Any]]) -> Sequence[int]:
    """The words that show whether an empty one has gained an item."""
    empty = kind()
    return _altered(empty, lambda: empty.append(0) if isinstance(empty, list) else empty.add(0))


@functools.cache
def _dict_counter() -> Sequence[int]:
    table = {"key": 0}
    counter = _altered(table, lambda: table.update(key=1))
    # An instance's attributes may be stored past its dict, once the interpreter has warmed up.
    for owner in types.SimpleNamespace(), type("Owner", (), {})():
        owner.key, own, seen = None, vars(owner), set()
        for owner.key in range(200):
            seen.add(tuple(_read(id(own), counter)))
        if len(seen) < 200:
            return ()
    return counter


@functools.cache
def _order_words() -> Sequence[int]:
    table = OrderedDict.fromkeys("abcd")
    return _altered(table, lambda: table.move_to_end("b"))


def _altered(target: object, change: Callable[[], object]) -> list[int]:
    words = range(1, type(target).__basicsize__ // _WORD)
    before = _read(id(target), words)
    change()
    return [n for n, a, b in zip(words, before, _read(id(target), words), strict=True) if a != b]


@dataclass(frozen=True)
class _Offsets:
    """The offset of each field, in words, in the object that its comment names."""

    body: int  # a Tensor
    storage: int  # its body, like the next
    counter: int
    data: int  # its storage. The deleter and its argument follow.
    version: int  # its counter


class TensorFingerprint:
    """Reads tensors' layouts, versions and copy-on-write flags. The caller keeps them alive."""

    def __init__(
        self,
        layout: _Offsets,
        tensors: Sequence[Tensor],
        weights: Sequence[Tensor],
        shared: Sequence[Tensor],
    ) -> None:
        bodies = list(map(internals.body_of, tensors))
        self._bodies = _ordered(locate(map(id, tensors), [layout.body]))
        self._fields = _ordered(locate(bodies, [layout.storage, *range(layout.counter, _BODY)]))
        self._known = [gather(places).tobytes() for places in (self._bodies, self._fields)]
        counters = gather(locate(map(internals.body_of, weights), [layout.counter]))
        leaves = (
            locate(counters[counters > 0].tolist(), [layout.version]),
            locate(map(internals.memory_of, weights), [layout.data, layout.data + 1]),
            locate(map(internals.memory_of, shared), [_HOLDERS]),
            locate(map(internals.body_of, shared), [_HOLDERS]),
        )
        self._leaves = _ordered(np.concatenate(leaves))

    def read(self) -> bytes | None:
        """The fingerprint, or None once a tensor has other parts, as the old may be freed."""
        bodies, fields = self._known
        if gather(self._bodies).tobytes() != bodies or gather(self._fields).tobytes() != fields:
            return None
        return gather(self._leaves).tobytes()


def _ordered(indices: Array) -> Array:
    return indices[fetch_order(indices)]


def fingerprint_of(
    tensors: Sequence[Tensor], weights: Sequence[Tensor], shared: Sequence[Tensor]
) -> Callable[[], bytes | None]:
    """A fingerprint of the layouts of `tensors`, writes to `weights`, and `shared`'s holders."""
    if (layout := _layout()) is None or any(x.ndim > _INLINE_AXES for x in tensors):
        return lambda: None
    return TensorFingerprint(layout, tensors, weights, shared).read


def data_pointer(storage: UntypedStorage) -> Sequence[int] | None:
    """The address of its memory, the function that frees that, and the function's argument."""
    if (layout := _layout()) is None:
        return None
    return _read(internals.body_of(storage), range(layout.data, layout.data + 3))


@functools.cache
def _layout() -> _Offsets | None:
    with internals.outside_tracing(), torch.inference_mode(False), torch.no_grad():
        try:
            layout = _find_layout()
        except ValueError:
            return None
        return layout if all(_shows(layout, change) for change in _CHANGES) else None


def _find_layout() -> _Offsets:
    x = torch.zeros(99, device="cpu")
    # What `detach` gives shares the counter, and `data` has one of its own. Unused words may hold
    # anything, so many of each have to agree before one is taken for an address.
    tensors = [x, *(x.detach() for _ in range(8)), *(x.data for _ in range(8))]
    bodies = np.array([_read(internals.body_of(y), range(_BODY)) for y in tensors], np.uint64)
    own = bodies[0].tolist()
    (counter,) = (
        n for n, words in enumerate(bodies.T) if len({*words[:9]}) == 1 and len({*words}) == 9
    )
    for _ in range(55):
        x.add_(1)
    return _Offsets(
        _read(id(x), range(type(x).__basicsize__ // _WORD)).index(internals.body_of(x)),
        own.index(internals.memory_of(x)),
        counter,
        _read(internals.memory_of(x), range(_STORAGE)).index(x.data_ptr()),
        [word & 0xFFFFFFFF for word in _read(own[counter], range(_COUNTER))].index(55),
    )


_CHANGES: tuple[Callable[[Tensor], object], ...] = (
    lambda x: x.add_(1),
    lambda x: x.data.add_(1),
    lambda x: setattr(x, "data", x.data.transpose(3, 4)),
    lambda x: setattr(x, "data", x.data.view(torch.int32)),
    lambda x: setattr(x, "data", x.data.as_strided(x.shape, x.stride(), 1)),
    lambda x: setattr(x, "data", x.clone()),
    lambda x: torch.utils.swap_tensors(x, nn.Parameter(x.clone())),  # type: ignore[no-untyped-call]
)


def _shows(layout: _Offsets, change: Callable[[Tensor], object]) -> bool:
    weight = nn.Parameter(torch.zeros(2, 2, 2, 2, 2, device="cpu")[:1], requires_grad=False)
    internals.copy_on_write(weight)
    fingerprint = TensorFingerprint(layout, [weight], [weight], [])
    before = fingerprint.read()
    change(weight)
    return before is not None and fingerprint.read() != before
