"""Captures a model's writes to Python state while it is traced, which torch.export drops.

    self.mean = 0.9 * self.mean + x     a buffer: it becomes an update in place
    features["y"] = y                   a tensor from the inputs: it becomes a further output,
                                        which is stored there after each call
    self.table = torch.arange(8)        a tensor from constants: it is folded, and not stored
    self.is_ready = True                anything else

`rehearsal.py` makes sure that none but the first can change a later result.
"""

import functools
import gc
import operator
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor

from tensmith.errors import TensmithError
from tensmith.frontends.torch import internals
from tensmith.frontends.torch.changes.places import Place, Write, apply, is_same
from tensmith.frontends.torch.changes.reach import Reach
from tensmith.frontends.torch.trace_observer import TraceObserver
from tensmith.frontends.torch.trees import Structure, flatten


@dataclass(frozen=True, eq=False)
class Effect:
    write: Write
    is_traced: bool  # The value has fake tensors in it, which must not stay in the user's objects.
    structure: Structure | None  # of such a value, if it can be put together again
    outputs: range  # where its tensors are among the outputs of the trace


@dataclass(frozen=True)
class Replay:
    """Makes a trace's writes again after a call, with the tensors that the call has computed."""

    effects: Sequence[Effect] = ()
    growing: Collection[Place] = ()

    def __call__(self, tensors: Iterator[Tensor]) -> None:
        for effect in self.effects:
            write = effect.write
            value = effect.structure.build(tensors) if effect.structure else write.new
            if write.place.is_sequence and write.place in self.growing:
                write.place.target.append(value)
            else:
                write.place.write({write.key: value})


def hidden_state(names: Sequence[str]) -> TensmithError:
    return TensmithError(
        f"{' or '.join(list(dict.fromkeys(names))[:3])} carries a value from one call to the next, "
        "which compiled code would miss. Make it a buffer of a fixed shape with register_buffer, "
        "or an argument of the model; if it is set only once, call the model before compiling it."
    )


def take_updates(
    reach: Reach, writes: Sequence[Write], observer: TraceObserver
) -> tuple[list[Write], list[tuple[Tensor, Tensor]]]:
    """Undoes each `self.buffer = new`. Returns the other writes, and the buffer updates."""
    owners = {id(internals.buffers_of(module)): type(module).__name__ for module in reach.modules}
    assigned = [x for x in writes if id(x.place.target) in owners]
    apply(write.inverse() for write in assigned)
    updates = [(f"the buffer {owners[id(x.place.target)]}.{x.key}", x.old, x.new) for x in assigned]
    for old, new in observer.rebound.values():
        holders = reach.slots_of(functools.partial(operator.is_, old))
        updates += [(place.name(key), old, new) for place, key in holders[:1]]
    for name, old, new in updates:
        are_tensors = isinstance(old, Tensor) and isinstance(new, Tensor)
        if not are_tensors or (old.shape, old.dtype) != (new.shape, new.dtype):
            raise TensmithError(f"{name} is state, so it must keep its shape and dtype")
    others = [x for x in writes if id(x.place.target) not in owners]
    return others, [(old, observer.current(new).clone()) for _, old, new in updates]


def describe(reach: Reach, writes: Sequence[Write], outputs: list[Tensor]) -> list[Effect]:
    """The writes as effects. Appends the tensors that they store to `outputs`."""
    effects = []
    for write in writes:
        if write.key in internals.RECURRENT_CACHES or is_same(
            write.old, write.new, reach.by_target
        ):
            continue
        is_traced, structure, tensors = holds_fakes(write.new, reach), None, list[Tensor]()
        try:
            structure = flatten(write.new, tensors, "stored value") if is_traced else None
        except TensmithError as error:
            if any(isinstance(x, Tensor) for x in internals.tree_leaves(write.new)):
                raise TensmithError(f"the model sets {write.name}, and {error}") from None
            tensors = []
        places = range(len(outputs), len(outputs) + len(tensors))
        effects.append(Effect(write, is_traced, structure, places))
        outputs += tensors
    return effects


def holds_fakes(root: object, reach: Reach) -> bool:
    """Whether a fake tensor or symbolic number is reachable through objects new to the trace."""
    pending, seen = [root], set(reach.objects) - {id(root)}
    while pending:
        value = pending.pop()
        kind = type(value)
        if id(value) in seen or issubclass(kind, type | ModuleType):
            continue
        seen.add(id(value))
        if issubclass(kind, torch.SymInt | torch.SymFloat | torch.SymBool):
            return True
        if isinstance(value, Tensor):
            if internals.is_traced(value):
                return True
        elif isinstance(value, FunctionType):
            pending += [value.__closure__, value.__defaults__]
        else:
            pending += gc.get_referents(value)
    return False


def clear_faked_caches(reach: Reach) -> None:
    """Clears each `lru_cache` that has kept a fake tensor from the trace."""
    for cache in reach.caches:
        results: list[Any] = [x for x in gc.get_referents(cache) if not callable(x)]
        if holds_fakes(results, reach):
            cache.cache_clear()
