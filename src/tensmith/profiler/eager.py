"""Times the operators that PyTorch runs by itself.

It uses private names of PyTorch's itself, because `frontend/internals.py` is slow to import.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from tensmith.profiler.recording import Operator, now

# What `x.numpy()` and its like call. They do no work.
_BOOKKEEPING = ("detach", "alias", "lift_fresh", "resolve_conj", "resolve_neg")
# Where the left operand is, among the arguments.
_PRODUCTS = {"mm": 0, "bmm": 0, "matmul": 0, "linear": 0, "mv": 0, "addmm": 1, "baddbmm": 1}
_CONVOLUTIONS = ("convolution", "_convolution", "conv1d", "conv2d", "conv3d")


class Listener(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, is_wanted: Callable[[], bool], record: Callable[[Operator], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._is_wanted, self._record = is_wanted, record

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Else torch.compile would compile nothing."""
        return True

    def insert(self) -> None:
        """Below any modes of the user's, which may end before this does."""
        _replace_modes(lambda modes: [self, *modes])

    def remove(self) -> None:
        _replace_modes(lambda modes: [mode for mode in modes if mode is not self])

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        start = now()
        result = func(*args, **(kwargs or {}))
        end = now()
        name = func.__name__.partition(".")[0]
        is_work = name not in _BOOKKEEPING and func.namespace != "prim"
        if is_work and self._is_wanted() and not _is_tracing():
            tensors = {id(x): x for x in _dense_tensors((*args, result))}.values()
            is_view = getattr(func, "is_view", False) or name.startswith("empty")
            size = 0 if is_view else _bytes(name, list(tensors))
            flops, bits = _flops(name, args, result)
            threads = torch.get_num_threads()
            self._record(Operator(str(func), start, end, flops, size, bits, threads))
        return result


def _replace_modes(change: Callable[[list[Any]], list[Any]]) -> None:
    """Not by `with`, which sets flags for all threads, and expects them to end in order."""
    count = torch._C._len_torch_dispatch_stack()
    modes = [torch._C._pop_torch_dispatch_stack(None) for _ in range(count)]
    for mode in change(modes[::-1]):
        torch._C._push_on_torch_dispatch_stack(mode)


def _is_tracing() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def _is_dense(value: object) -> bool:
    is_plain = isinstance(value, Tensor) and type(value) in (Tensor, nn.Parameter)
    return is_plain and value.layout is torch.strided and not value.is_nested  # type: ignore[attr-defined]


def _dense_tensors(values: Sequence[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _dense_tensors(value)
        elif _is_dense(value):
            yield value


def _bytes(name: str, tensors: Sequence[Tensor]) -> int:
    sizes = [x.nbytes for x in tensors]
    if sizes and name in ("embedding", "index_select", "index", "gather"):
        sizes[0] = min(sizes[0], sizes[-1])  # Only what is picked is read.
    return sum(sizes)


def _flops(name: str, args: Sequence[Any], result: Any) -> tuple[int, int]:
    """Those of products, with the width of their numbers. Other operators count as none."""
    output = result[0] if isinstance(result, tuple) and result else result
    if not (_is_dense(output) and all(_is_dense(x) for x in args if isinstance(x, Tensor))):
        return 0, 32
    terms = 0
    if name in _PRODUCTS:
        terms = output.numel() * args[_PRODUCTS[name]].shape[-1]
    elif name in _CONVOLUTIONS or name.startswith("conv_transpose"):
        is_transposed = "transpose" in name or (name.endswith("convolution") and args[6])
        terms = (args[0] if is_transposed else output).numel() * math.prod(args[1].shape[1:])
    elif "scaled_dot_product" in name and "backward" not in name:
        terms = (args[0].numel() + output.numel()) * args[1].shape[-2]
    return 2 * terms, 8 * output.itemsize
