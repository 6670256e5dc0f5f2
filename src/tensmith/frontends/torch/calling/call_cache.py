"""Caches argument checks for repeated calls.

An inference leaves nothing of Python in the core's caches, so each line around it takes ten times
its usual time. Naming the arguments, taking them apart and making arrays of them would be a tenth
of a small network's latency. For plain tensors, all of that follows from their shapes and types.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tensmith.frontends.torch import internals
from tensmith.frontends.torch.calling.build import Build
from tensmith.frontends.torch.calls import Call
from tensmith.frontends.torch.dtypes import is_lazy

_MOST_CALLS = 1024
_FLAGS = (bool, type(None))


@dataclass(frozen=True, slots=True)
class CachedCall:
    build: Build
    call: Call  # without its data
    order: tuple[int, ...]  # of the tensors that the build takes, as the caller wrote them
    shapes: tuple[tuple[int, ...], ...]

    def run(self, addresses: Sequence[int]) -> Any:
        return self.build.run_at(self.shapes, [addresses[number] for number in self.order])


def call_key(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Hashable, list[int]]:
    """The shapes and types of a call, and its tensors' addresses. None if one needs a copy."""
    key: list[Hashable] = [*kwargs]
    addresses = []
    try:
        for x in (*args, *kwargs.values()):
            if type(x) in _FLAGS:
                key.append(x)
                continue
            if not (type(x) is Tensor and x.is_cpu and x.is_contiguous()) or is_lazy(x):
                return None, []
            if x.__dict__ or (x.requires_grad and torch.is_grad_enabled()):
                return None, []
            address, dtype = x.data_ptr(), x.dtype
            if not address or address % dtype.itemsize or address in addresses:
                return None, []
            key += x.shape, x.stride(), dtype
            addresses.append(address)
    except RuntimeError:  # A nested tensor has no shape, and one inside vmap no memory.
        return None, []
    is_special = internals.in_forward_mode() or internals.has_modes()
    return None if is_special else tuple(key), addresses


def order_of(written: Sequence[Any], call: Call) -> tuple[int, ...]:
    """Where each of the call's tensors is among the addresses that `call_key` gives."""
    places = {id(x): n for n, x in enumerate(x for x in written if type(x) is Tensor)}
    return tuple(places[id(x)] for x in call.tensors)


class CallCache(dict[Hashable, CachedCall]):
    """By `call_key`."""

    def add(self, key: Hashable, build: Build, written: Sequence[Any], call: Call) -> None:
        if key is not None and build.reads_in_place:
            if len(self) >= _MOST_CALLS:
                self.clear()
            shapes = tuple(tuple(x.shape) for x in call.tensors)
            self[key] = CachedCall(build, call.without_data(), order_of(written, call), shapes)
