"""Detects changed weights, down to one element, however they were written.

A hash of each weight's bytes decides. Hashing takes about as long as an inference, so it is spared
for a weight whose write barrier has stood since it was last hashed.
"""

import ctypes
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor
from xxhash import xxh3_128_digest

from tensmith.core.forking import fork_safe
from tensmith.frontends.torch import internals
from tensmith.frontends.torch.changes import barriers
from tensmith.frontends.torch.changes.fingerprint import fingerprint_of

_WORTH_A_SEARCH = 1 << 18  # bytes. Fewer are hashed in ten microseconds.
_LOCK = fork_safe(threading.RLock())


@dataclass
class _Watched:
    tensor: Tensor
    digest: bytes = b""  # of the values that were packed
    proof: tuple[int, int] | None = None  # the barrier and the version with which it last had them

    def status(self) -> tuple[int, int] | None:
        # The version shows a write that another thread had begun before the barrier went up.
        version = 0 if self.tensor.is_inference() else internals.version_of(self.tensor)
        return (barrier, version) if (barrier := barriers.barrier_on(self.tensor)) else None


class WeightGuard:
    def __init__(self, tensors: Iterable[Tensor], state: Iterable[Tensor] = ()) -> None:
        """The values of `state` are read afresh by each call, so only its layout matters."""
        live = {id(x): x for x in state}
        held = {id(x): x for x in tensors if internals.has_memory(x)}
        self.tensors = [*(held | live).values()]
        self._layouts = list(map(_layout_of, self.tensors))
        self.values = [x for x in held.values() if id(x) not in live and x.numel()]
        self._weights = list(map(_Watched, self.values))
        self.hashed_bytes = 0  # by each call, for want of barriers
        self._searches = 0  # that were called for
        # All that the next call compares, in one attribute, since threads read it with no lock.
        self._quick: Callable[[], bool] = lambda: False

    def are_surely_unchanged(self) -> bool:
        return self._quick()

    def have_moved(self) -> bool:
        """Whether a layout changed, as by `weight.data = other`, `t_()` or `model.double()`."""
        with internals.unseen_by_overrides():
            return list(map(_layout_of, self.tensors)) != self._layouts

    def have_new_values(self, prepare: bool) -> bool:
        """Whether any hash changed. With `prepare`, it sets barriers to speed up later checks."""
        with _LOCK, internals.unseen_by_overrides(), internals.unseen_by_modes():
            shared = self._set_barriers() if prepare else []
            fingerprint = fingerprint_of(self.tensors, self.values, shared)
            stamp, latest, unguarded = fingerprint(), barriers.latest, []
            for weight in self._weights:
                if (status := weight.status()) is None or status != weight.proof:
                    if digest_of(weight.tensor) != weight.digest:
                        return True
                    weight.proof = status
                    unguarded += [weight] if status is None else []
            self.hashed_bytes = sum(x.tensor.nbytes for x in unguarded) if prepare else 0
            if prepare and stamp is not None and all(x.tensor.is_cpu for x in unguarded):
                memory = [_bytes_of(x.tensor) for x in unguarded]
                digests = [x.digest for x in unguarded]
                self._quick = lambda: (
                    fingerprint() == stamp
                    and barriers.latest == latest
                    and (not memory or list(map(xxh3_128_digest, memory)) == digests)
                )
            return False

    def read(self) -> list[bytes]:
        with _LOCK, internals.unseen_by_overrides(), internals.unseen_by_modes():
            return list(map(digest_of, self.values))

    def unchanged(self, digests: Sequence[bytes]) -> set[int]:
        """The ids of the tensors that were packed with these values."""
        return {
            id(x.tensor) for x, new in zip(self._weights, digests, strict=True) if x.digest == new
        }

    def accept(self, digests: Sequence[bytes]) -> None:
        """Takes these for the values that were packed."""
        with _LOCK:
            self._quick = lambda: False
            self._weights = list(map(_Watched, self.values, digests))

    def _set_barriers(self) -> list[Tensor]:
        """Sets barriers, and returns the weights that cannot have one for their other holders."""
        groups = defaultdict(list)
        for tensor in self.values:
            if not barriers.barrier_on(tensor):
                groups[tensor.untyped_storage()].append(tensor)
        shared = {}
        for storage, tensors in groups.items():
            if barriers.belongs_to_pytorch(storage):
                if barriers.are_only_holders(tensors):
                    barriers.set_barrier(tensors[0])
                else:
                    shared[storage] = tensors
        if sum(storage.nbytes() for storage in shared) >= _WORTH_A_SEARCH:
            self._searches += 1
            if self._searches.bit_count() == 1:  # ever more rarely, for it is slow
                lent = barriers.lent(shared)
                for storage in [storage for storage in shared if id(storage) not in lent]:
                    barriers.set_barrier(shared.pop(storage)[0])
        return [tensor for tensors in shared.values() for tensor in tensors]


def digest_of(tensor: Tensor) -> bytes:
    here = tensor if tensor.is_cpu else tensor.detach().cpu()
    return xxh3_128_digest(_bytes_of(here))


def _bytes_of(tensor: Tensor) -> memoryview:
    """A tensor's bytes, first to last. Unlike a NumPy view, this keeps its barrier."""
    span = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    kind = ctypes.c_char * (span * tensor.itemsize if tensor.numel() else 0)
    return memoryview(kind.from_address(internals.address_of(tensor)))


def _layout_of(x: Tensor) -> tuple[object, ...]:
    """A tensor's layout. It holds the storage, so that no other can reuse its address."""
    storage = x.untyped_storage()
    return (
        storage,
        storage.nbytes(),
        x.storage_offset(),
        x.dtype,
        x.shape,
        x.stride(),
        x.is_neg(),
        x.is_conj(),
    )
