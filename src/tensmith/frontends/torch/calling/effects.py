"""Applies, and takes back, a model's changes to tensors."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn

from tensmith.core.forking import delaying_forks
from tensmith.frontends.torch import internals
from tensmith.frontends.torch.calling.keys import draw_key
from tensmith.frontends.torch.dtypes import is_lazy, to_array, to_tensor
from tensmith.runtime.executable import Executable
from tensmith.runtime.interrupts import commit


def run_in_place(executable: Executable, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Native code writes to the tensors' own memory."""
    with internals.unseen_by_modes():  # To a profiler, converting would be operators.
        arrays, updates = list(map(to_array, tensors)), executable.signature.updates
        # A child undoes a call that it was forked in, which it must not do to shared memory.
        is_shared = any(tensors[n].untyped_storage().is_shared() for n in updates)
        with delaying_forks() if is_shared else nullcontext():
            results = executable.run(arrays, [draw_key()] if executable.signature.draws else ())
        for number in updates:
            if is_lazy(tensors[number]):  # Its array was a copy.
                overwrite([tensors[number]], [to_tensor(arrays[number])])
            torch.autograd.graph.increment_version(tensors[number])
        return list(map(to_tensor, results))


def overwrite(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    """All or none, as a forked child or a handler of Ctrl-C sees it."""

    def copy() -> None:
        with torch.inference_mode(any(map(Tensor.is_inference, tensors))), torch.no_grad():
            for tensor, value in zip(tensors, values, strict=True):
                tensor.copy_(value)

    with delaying_forks():
        commit(copy)


@contextmanager
def undone(
    modules: Iterable[nn.Module], state: Sequence[Tensor]
) -> Iterator[Callable[[], list[Tensor]]]:
    """Leaves the state, the buffers that modules hold, and the random numbers as they were.

    It gives a function for the state of the moment, in which a buffer may have been replaced.
    """
    held = [(m, name, x) for m in modules for name, x in m.named_buffers(recurse=False)]

    def current() -> list[Tensor]:
        replacements = {id(old): getattr(module, name) for module, name, old in held}
        return [replacements.get(id(tensor), tensor) for tensor in state]

    saved, memory = [tensor.detach().clone() for tensor in state], [x.data for x in state]
    try:
        with torch.random.fork_rng(devices=[]):
            yield current
    finally:
        for module, name, tensor in held:
            setattr(module, name, tensor)
        for tensor, data in zip(state, memory, strict=True):
            tensor.data = data
        pairs = [(new, old) for new, old in zip(state, saved, strict=True) if not new.equal(old)]
        overwrite([new for new, _ in pairs], [old for _, old in pairs])
