"""Write barriers on tensors, made of PyTorch's copy-on-write flag.

PyTorch clears that flag whenever it gives out a pointer to write through: to an operator, a fused
optimiser or NumPy. With no copy left to part from, the data stays where it is. So memory whose flag
is still set has not been written, provided that nothing had such a pointer when it was set.
"""

import functools
import gc
import itertools
import weakref
from collections import Counter
from collections.abc import Collection, Sequence

import torch
from torch import Tensor, UntypedStorage

from tensmith.frontends.torch import internals
from tensmith.frontends.torch.changes.fingerprint import data_pointer

# Compiled models may share a weight, and one must not take another's barrier for its own.
_barriers: weakref.WeakKeyDictionary[UntypedStorage, int] = weakref.WeakKeyDictionary()
_numbers = itertools.count(1)
latest = 0  # the number of the last barrier that was set


def barrier_on(tensor: Tensor) -> int | None:
    """The number of the barrier on a tensor's memory, if one stands."""
    is_up = internals.is_copy_on_write(tensor)
    return _barriers.get(tensor.untyped_storage()) if is_up else None


def set_barrier(tensor: Tensor) -> None:
    """Sets a barrier on memory that `belongs_to_pytorch`, and has no other pointer to it."""
    global latest
    storage = tensor.untyped_storage()
    if _is_slice(storage):  # of a mapped checkpoint, which cannot take the flag
        internals.reallocate(storage)
    latest = _barriers[storage] = next(_numbers)
    internals.copy_on_write(tensor)


def belongs_to_pytorch(storage: UntypedStorage) -> bool:
    """Whether PyTorch owns the memory, and not NumPy or other processes."""
    pointer = data_pointer(storage)
    return pointer is not None and (pointer[0] == pointer[2] or _is_slice(storage))


def are_only_holders(tensors: Collection[Tensor]) -> bool:
    """Whether these, which share one storage, are all that can reach it."""
    storage = next(iter(tensors)).untyped_storage()
    bases = {id(base): base for base in map(internals.base_of, tensors) if base is not None}
    holders = [*({id(x): x for x in tensors} | bases).values()]
    return internals.holders_of(storage) == len(holders) and not _exported(holders)


def lent(storages: Collection[UntypedStorage]) -> set[int]:
    """The ids of the storages that NumPy or DLPack may point into, by a search of the heap.

    Other holders, such as a state dict or autograd's saved tensors, write through PyTorch.
    """
    if gc.get_freeze_count():  # which hides objects from the search
        return set(map(id, storages))
    gc.collect()
    wanted = {internals.body_of(storage) for storage in storages}
    tensors = [
        x
        for x in gc.get_objects()
        if issubclass(type(x), Tensor)
        and internals.has_memory(x)
        and internals.memory_of(x) in wanted
    ]
    # An array holds a tensor of its own making, and the collector does not look inside arrays.
    referrers = (x for x in gc.get_referrers(*tensors) if x is not tensors and type(x) is not tuple)
    visible = set(map(id, gc.get_referents(*referrers)))
    visible |= {id(internals.base_of(x)) for x in tensors}
    hidden = [x for x in tensors if id(x) not in visible and not x.requires_grad]
    return {id(x.untyped_storage()) for x in (*hidden, *_exported(tensors))}


def _exported(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The tensors that native code holds, as DLPack does. It takes none that needs a grad."""
    views = Counter(id(internals.base_of(x)) for x in tensors)
    return [x for x in tensors if internals.holders_of(x) > views[id(x)] and not x.requires_grad]


def _is_slice(storage: UntypedStorage) -> bool:
    pointer = data_pointer(storage)
    return pointer is not None and pointer[1] == _deleter_of_slices()


@functools.cache
def _deleter_of_slices() -> int | None:
    part = torch.UntypedStorage(2, device="cpu")[1:]  # type: ignore[no-untyped-call]
    pointer = data_pointer(part) if internals.CAN_REALLOCATE else None
    return pointer[1] if pointer else None
