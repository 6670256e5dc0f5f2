"""Draws the key for a call from PyTorch's generator, so that `torch.manual_seed` governs it.

A forked child has a copy of that generator, so workers would all draw the same keys. Until a child
is seen to have seeded the generator itself, its keys are therefore offset, by an amount that
follows from the order of the forks. A seeded program still repeats from run to run.
"""

import functools
import itertools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np
import torch

from tensmith.core.dtypes import Array
from tensmith.frontends.torch import internals

_GENERATOR = ContextVar[torch.Generator | None]("generator", default=None)


@dataclass(frozen=True)
class _Inherited:
    """The generator, as a child got it."""

    forks: tuple[int, ...]  # that led to this process, each by its number in the parent
    seed: int
    was_used: bool  # since it was seeded

    def is_reseeded(self) -> bool:
        return torch.initial_seed() != self.seed or (self.was_used and not _is_used())


class _Forks:
    def __init__(self) -> None:
        self.inherited: _Inherited | None = None
        self._numbers, self._pending = itertools.count(1), threading.local()
        os.register_at_fork(before=self._before, after_in_child=self._in_child)

    def offset(self) -> int:
        if (inherited := self.inherited) and inherited.is_reseeded():
            inherited = self.inherited = None
        return hash(inherited.forks) if inherited else 0

    def _before(self) -> None:
        """In the parent, for the child may find the generator's lock held."""
        earlier = self.inherited.forks if self.inherited else ()
        with internals.outside_tracing(), internals.unseen_by_modes():
            forks = (*earlier, next(self._numbers))
            self._pending.value = _Inherited(forks, torch.initial_seed(), _is_used())

    def _in_child(self) -> None:
        self.inherited = getattr(self._pending, "value", None)


@functools.cache
def watch_forks() -> _Forks:
    """From the first build that draws, so that other programs' forks pay nothing."""
    return _Forks()


@contextmanager
def drawing_from(generator: torch.Generator | None) -> Iterator[None]:
    """This thread's calls take their keys from it. None is PyTorch's own."""
    token = _GENERATOR.set(generator)
    try:
        yield
    finally:
        _GENERATOR.reset(token)


def draw_key() -> Array:
    with internals.unseen_by_modes():
        generator = _GENERATOR.get()
        offset = watch_forks().offset() if generator is None else 0
        key = torch.empty((), dtype=torch.int64, device="cpu")
        key.random_(-(2**63), None, generator=generator)
        return np.array(int(key) ^ offset, np.int64)


def _is_used() -> bool:
    fresh = torch.Generator().manual_seed(torch.initial_seed())
    return not torch.get_rng_state().equal(fresh.get_state())
