"""The words of memory in which a change to some dicts and tensors would show.

Asking a model's thousand objects whether they have changed takes up to a millisecond once a call
has pushed them out of the cache, for each question waits for memory. A gather of the words waits
for many at once. Where they lie is not assumed: it is found, and tried, on objects made for the
purpose. In a Python or a PyTorch where that fails, there is no fingerprint.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from tensmith.core.dtypes import Array
from tensmith.frontend import internals

_WORD = 8
# The least sizes, in words, of PyTorch's TensorImpl, StorageImpl and VersionCounter.
_BODY, _STORAGE, _COUNTER = 20, 6, 3


class _Memory:
    """All of it but the first word, since nothing can be made at address 0."""

    __array_interface__: ClassVar = {
        "version": 3,
        "shape": (1 << 54,),
        "typestr": "=u8",
        "data": (_WORD, True),
    }


# Only the method is kept, for a debugger that printed the array would crash.
_gather = np.asarray(_Memory()).take


def _places(addresses: Iterable[int], word: int) -> Array:
    return np.fromiter(addresses, np.int64) // _WORD + (word - 1)


def _words(address: int, count: int) -> list[int]:
    return list(map(int, _gather(_places([address], 0) + np.arange(count))))


@dataclass(frozen=True)
class _Layout:
    """The number of a word in the object that each comment names."""

    changes: int  # a dict
    body: int  # a Tensor
    storage: int  # its body, like the next two
    start: int
    counter: int
    data: int  # its storage
    version: int  # its counter


class Fingerprint:
    def __init__(
        self,
        layout: _Layout,
        tables: Iterable[object],
        tensors: Sequence[Tensor],
        counted: Collection[int],
    ) -> None:
        bodies = list(map(internals.body_of, tensors))
        versioned = [body for x, body in zip(tensors, bodies, strict=True) if id(x) in counted]
        counters = _places(versioned, layout.counter)
        self._pointers = (
            _places(map(id, tensors), layout.body),
            np.concatenate([_places(bodies, layout.storage), counters]),
        )
        self._targets = [_gather(places).tobytes() for places in self._pointers]
        self._leaves = np.sort(
            np.concatenate(
                [
                    _places(map(id, tables), layout.changes),
                    _places(bodies, layout.start),
                    _places(map(internals.memory_of, tensors), layout.data),
                    _places(_gather(counters).tolist(), layout.version),
                ]
            )
        )

    def read(self) -> bytes | None:
        """None once a tensor has other parts, for the old ones may have been freed."""
        for places, targets in zip(self._pointers, self._targets, strict=True):
            if _gather(places).tobytes() != targets:
                return None
        return _gather(self._leaves).tobytes()


def fingerprint_of(
    tables: Collection[object], tensors: Sequence[Tensor], counted: Iterable[Tensor]
) -> Callable[[], bytes | None]:
    """The caller keeps these alive. `counted` are the tensors whose changes in place matter."""
    is_plain = all(type(x) is dict for x in tables) and all(
        type(x) in (Tensor, nn.Parameter) for x in tensors
    )
    if not is_plain or (layout := _layout()) is None:
        return lambda: None
    return Fingerprint(layout, tables, tensors, set(map(id, counted))).read


@functools.cache
def _layout() -> _Layout | None:
    with internals.outside_tracing(), torch.inference_mode(False), torch.no_grad():
        try:
            layout = _find_layout()
        except ValueError:
            return None
        return layout if all(_shows(layout, change) for change in _CHANGES) else None


def _find_layout() -> _Layout:
    table, length = {"key": 0}, dict.__basicsize__ // _WORD
    before, table["key"] = _words(id(table), length), 1
    (changes,) = (n for n, word in enumerate(_words(id(table), length)) if word != before[n])

    x = torch.zeros(99, device="cpu")[77:]
    # What `detach` gives shares the counter, and `data` has one of its own. Unused words may hold
    # anything, so many of each have to agree before one is taken for an address.
    tensors = [x, *(x.detach() for _ in range(8)), *(x.data for _ in range(8))]
    bodies = np.array([_words(internals.body_of(y), _BODY) for y in tensors], np.uint64)
    own = bodies[0].tolist()
    (counter,) = (
        n for n, words in enumerate(bodies.T) if len({*words[:9]}) == 1 and len({*words}) == 9
    )
    for _ in range(55):
        x.add_(1)
    return _Layout(
        changes,
        _words(id(x), type(x).__basicsize__ // _WORD).index(internals.body_of(x)),
        own.index(internals.memory_of(x)),
        own.index(77),
        counter,
        _words(internals.memory_of(x), _STORAGE).index(x.untyped_storage().data_ptr()),
        [word & 0xFFFFFFFF for word in _words(own[counter], _COUNTER)].index(55),
    )


_CHANGES: tuple[Callable[[nn.Linear], object], ...] = (
    lambda layer: layer.eval(),
    lambda layer: delattr(layer, "bias"),
    lambda layer: setattr(layer, "bias", None),
    lambda layer: layer.weight.add_(1),
    lambda layer: setattr(layer.weight, "data", layer.weight.data[1:]),
    lambda layer: layer.double(),
    lambda layer: torch.utils.swap_tensors(layer.weight, nn.Parameter(layer.bias.clone())),  # type: ignore[no-untyped-call]
)


def _shows(layout: _Layout, change: Callable[[nn.Linear], object]) -> bool:
    layer = nn.Linear(2, 2, device="meta").to_empty(device="cpu")  # which draws no random numbers
    tensors, tables = [layer.weight], [vars(layer), *internals.registries(layer)]
    fingerprint = Fingerprint(layout, tables, tensors, {id(layer.weight)})
    before = fingerprint.read()
    change(layer)
    return before is not None and fingerprint.read() != before
