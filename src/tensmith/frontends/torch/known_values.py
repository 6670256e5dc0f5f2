"""Lets a trace see the values that come from constants alone.

To torch.export a buffer is data, so `if length <= self.padding:` stops it, though the answer never
changes. Here each fake tensor that comes only from the model's own tensors has a real twin, which
answers such questions.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tensmith.frontends.torch import internals


@dataclass(frozen=True)
class _Twin:
    value: Tensor
    sources: frozenset[Tensor]  # the real tensors that it comes from


class KnownValues(internals.DispatchMode):
    def __init__(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        """From each fake weight and its real one."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.read: set[Tensor] = set()  # the sources of the answers that were given
        self._twins: Any = WeakIdKeyDictionary()
        for fake, real in pairs:
            self._twins[fake] = _Twin(real, frozenset([real]))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = args, kwargs or {}
        twins, written = self._twins_of(func, given), internals.written_by(func, *given)
        if twins is None or any(map(self._is_models_own, written)):
            self._forget(written)
            result = func(*args, **given[1])
            if func is torch.ops.aten.index.Tensor:
                self._count_mask(args[1], result)
            return result
        sources = frozenset[Tensor]().union(*(x.sources for x in twins.values()))
        with internals.outside_tracing():
            real = internals.tree_map_only(Tensor, lambda x: twins[id(x)].value, given)
            values = func(*real[0], **real[1])
        if torch.Tag.data_dependent_output in func.tags:
            self.read |= sources
            return values
        results = func(*args, **given[1])
        for fake, value in zip(*map(internals.tree_leaves, (results, values)), strict=True):
            if isinstance(fake, Tensor):
                self._note(fake, _Twin(value, sources), bool(written))
        return results

    def _twins_of(self, func: Any, given: Any) -> dict[int, _Twin] | None:
        """By the operands' ids, if the result is the same in every call."""
        leaves = internals.tree_leaves(given)
        is_symbolic = any(isinstance(x, torch.SymInt | torch.SymFloat) for x in leaves)
        if (
            is_symbolic
            or func.namespace != "aten"
            or torch.Tag.nondeterministic_seeded in func.tags
        ):
            return None
        twins = {
            id(x): self._twins.get(x) if internals.is_traced(x) else _Twin(x, frozenset([x]))
            for x in leaves
            if isinstance(x, Tensor)
        }
        return twins if all(twins.values()) else None

    def _note(self, fake: Tensor, twin: _Twin, is_written: bool) -> None:
        for extent, count in zip(fake.shape, twin.value.shape, strict=True):
            if internals.depends_on_data(extent):
                internals.assume(extent == count)
                self.read |= twin.sources
        self._twins[fake] = twin
        for other in self._sharing([fake]) if is_written else ():
            old = self._twins[other]
            self._twins[other] = _Twin(old.value, old.sources | twin.sources)

    def _count_mask(self, indices: Sequence[Tensor | None], result: Tensor) -> None:
        """Of `x[mask]`, where only the mask is constant."""
        *skipped, mask = indices
        if mask is not None and mask.dtype is torch.bool and all(x is None for x in skipped):
            for twin in (self._twins_of(torch.ops.aten.sum.default, mask) or {}).values():
                with internals.outside_tracing():
                    count = int(twin.value.sum())
                internals.assume(result.shape[len(skipped)] == count)
                self.read |= twin.sources

    def _is_models_own(self, written: Tensor) -> bool:
        """Whether a write to its twin would reach the model."""
        if (twin := self._twins.get(written)) is None:
            return True
        return internals.memory_of(twin.value) in map(internals.memory_of, twin.sources)

    def _forget(self, written: Iterable[Tensor]) -> None:
        for fake in self._sharing(written):
            del self._twins[fake]

    def _sharing(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        memory = set(map(internals.memory_of, tensors))
        return [x for x in self._twins if internals.memory_of(x) in memory] if memory else []
