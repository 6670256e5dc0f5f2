"""Gives each replica its own buffers, such as a batch norm's statistics. They take turns."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

_Values = dict[str, Tensor]


class Replicas:
    """Outside `running`, the model holds the buffers of replica 0."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._others: dict[int, _Values] = {}
        self._left: _Values = {}  # in the model by the last call

    @contextmanager
    def during_call(self, count: int) -> Iterator[None]:
        """What has been written to a buffer since the last call reaches every replica."""
        if count == 1:
            yield
            return
        now = self._read()
        written = {name: x for name, x in now.items() if not _is_same(x, self._left.get(name))}
        for replica in range(1, count):
            self._others[replica] = self._others.get(replica, {}) | written
        try:
            yield
        finally:
            self._left = self._read()

    @contextmanager
    def running(self, replica: int) -> Iterator[None]:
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
    return other is not None and one.dtype == other.dtype and one.equal(other)
