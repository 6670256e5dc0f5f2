"""Times the operators that PyTorch runs by itself, and takes care not to change what they do.

It uses PyTorch's private names directly, as the front end's `internals.py` is slow to import.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch._C._dynamo import eval_frame
from torch.utils._python_dispatch import TorchDispatchMode

from tensmith.profiler.eager_work import bytes_of, flops_of
from tensmith.profiler.recording import EagerCall, now

# What `x.numpy()` and its like call. They do no work.
_BOOKKEEPING = ("detach", "alias", "lift_fresh", "resolve_conj", "resolve_neg")


class Listener(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, is_wanted: Callable[[], bool], record: Callable[[EagerCall], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._is_wanted, self._record = is_wanted, record

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """True, or torch.compile would compile nothing."""
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """False, as PyTorch's way imports Dynamo, which takes seconds. See `_SKIP` below."""
        return False

    def insert(self) -> None:
        """Inserts it below the user's dispatch modes, which may end before it does."""
        _replace_modes(lambda modes: [self, *modes])

    def remove(self) -> None:
        _replace_modes(lambda modes: [mode for mode in modes if mode is not self])

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        with _as_without_a_mode(func):
            start = now()
            result = func(*args, **(kwargs or {}))
            end = now()
        name = func.__name__.partition(".")[0]
        is_work = name not in _BOOKKEEPING and func.namespace not in ("prim", "profiler")
        if is_work and self._is_wanted() and not _is_tracing():
            (flops, bits), size = flops_of(name, args, result), bytes_of(name, func, args, result)
            self._record(
                EagerCall(str(func), start, end, flops, size, bits, torch.get_num_threads())
            )
        return result


_SKIP = eval_frame._FrameAction.SKIP
eval_frame.set_code_exec_strategy(
    Listener.__torch_dispatch__.__code__, eval_frame._FrameExecStrategy(_SKIP, _SKIP)
)


def _as_without_a_mode(func: Any) -> contextlib.AbstractContextManager[Any]:
    """Restores the dispatch keys that a mode turns off, and that an operator's body needs."""
    keys, may_cast = _keys_inside(func)
    if may_cast:
        with torch.overrides.enable_reentrant_dispatch():
            is_casting = torch.is_autocast_enabled("cpu")
        keys = keys.add(DispatchKey.AutocastCPU) if is_casting else keys
    included = torch._C._dispatch_tls_local_include_set()
    excluded = torch._C._dispatch_tls_local_exclude_set()
    return torch._C._ForceDispatchKeyGuard(included, excluded - keys)


@functools.cache
def _keys_inside(func: Any) -> tuple[DispatchKeySet, bool]:
    """The dispatch keys that an operator's body needs, and whether autocast applies in it."""
    keys = (
        DispatchKeySet(DispatchKey.Conjugate).add(DispatchKey.Negative).add(DispatchKey.ZeroTensor)
    )
    if not hasattr(func, "_schema") or not torch._C._dispatch_has_kernel(func.name()):
        return keys, False
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    is_composite = has(DispatchKey.CompositeImplicitAutograd) and not has(DispatchKey.CPU)
    # Such an operator leaves it to those in it to count the versions of what they change.
    if (is_composite or func._schema.is_mutable) and not has(DispatchKey.ADInplaceOrView):
        keys = keys.add(DispatchKey.ADInplaceOrView)
    return keys, is_composite and not has(DispatchKey.AutocastCPU)


def _replace_modes(change: Callable[[list[Any]], list[Any]]) -> None:
    """Edits the mode stack. `with` would set flags for all threads, and need nested exits."""
    count = torch._C._len_torch_dispatch_stack()
    modes = [torch._C._pop_torch_dispatch_stack(None) for _ in range(count)]
    for mode in change(modes[::-1]):
        torch._C._push_on_torch_dispatch_stack(mode)


def _is_tracing() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
