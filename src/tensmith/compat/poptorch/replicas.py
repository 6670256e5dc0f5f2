"""Gives each replica its own buffers, such as a batch norm's statistics. They take turns."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from tensmith.compat.batching import Batching
from tensmith.compat.poptorch.executor import Arguments

_Values = dict[str, Tensor]


class Replicas:
    """Outside a replica's turn, the model holds the buffers of replica 0."""

    def __init__(self, model: nn.Module, batching: Batching) -> None:
        self._model, self._batching = model, batching
        self._others: dict[int, _Values] = {}
        self._left: _Values = {}  # in the model by the last call

    def run(self, function: Callable[..., Any], micro_batches: Sequence[Arguments]) -> list[Any]:
        """Gives a result for each step and replica, even where replicas share their inputs."""
        batching, results = self._batching, []
        if batching.replicas == 1:
            return [function(*args, **kwargs) for args, kwargs in micro_batches]
        self._broadcast_writes()
        try:
            for first in range(0, len(micro_batches), batching.groups):
                for replica in range(batching.replicas):
                    args, kwargs = micro_batches[first + batching.group_of(replica)]
                    with self._turn_of(replica):
                        results.append(function(*args, **kwargs))
        finally:
            self._left = self._read()
        return results

    def _broadcast_writes(self) -> None:
        """What has been written to a buffer since the last call reaches every replica."""
        now = self._read()
        written = {name: x for name, x in now.items() if not _is_same(x, self._left.get(name))}
        for replica in range(1, self._batching.replicas):
            self._others[replica] = self._others.get(replica, {}) | written

    @contextmanager
    def _turn_of(self, replica: int) -> Iterator[None]:
        if replica == 0:
            yield
            return
        first = self._read()
        self._write(self._others[replica])
        try:
            yield
        finally:
            self._others[replica] = self._read()
            self._write(first)

    def _read(self) -> _Values:
        return {name: x.detach().clone() for name, x in self._model.named_buffers()}

    def _write(self, values: Mapping[str, Tensor]) -> None:
        with torch.no_grad():
            for name, buffer in self._model.named_buffers():
                buffer.copy_(values[name])


def _is_same(one: Tensor, other: Tensor | None) -> bool:
    """A NaN that has stayed one is no write."""
    if other is None or (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    return bool(((one == other) | (one.isnan() & other.isnan())).all())
