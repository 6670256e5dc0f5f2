"""Looks on while a model is traced, for what torch.export does not record."""

import inspect
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from tensmith.frontend import internals
from tensmith.frontend.problems import SOURCE_NOTE, user_frame

_READERS = frozenset(
    (
        *("item", "tolist", "numpy", "equal", "allclose", "is_nonzero"),
        *("__array__", "__bool__", "__float__", "__index__", "__int__", "__contains__"),
    )
)


class Sightings(TorchFunctionMode):
    """Finds the modules and real tensors in use, such as a closure's, and notes source lines."""

    def __init__(self) -> None:
        super().__init__()
        self.modules: dict[nn.Module, None] = {}
        self.tensors: dict[int, Tensor] = {}
        self.reads_values = False  # of real tensors, into Python
        self._caller: FrameType | None = None

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        for argument in (*args, *(kwargs or {}).values()):
            for item in argument if isinstance(argument, list | tuple) else (argument,):
                if isinstance(item, Tensor) and not internals.is_traced(item):
                    self.tensors[id(item)] = item
                    self.reads_values |= getattr(func, "__name__", "") in _READERS
        with fx.traceback.annotate({SOURCE_NOTE: self._source()}):
            return func(*args, **(kwargs or {}))

    @contextmanager
    def recording(self, caller: FrameType | None) -> Iterator[None]:
        """`caller` is the frame that calls the model."""
        thread, self._caller = threading.current_thread(), caller

        def see(module: nn.Module, args: Any) -> None:
            if threading.current_thread() is thread:
                self.modules[module] = None

        with nn.modules.module.register_module_forward_pre_hook(see), self:
            yield

    def _source(self) -> tuple[str, int]:
        frames = []
        frame = inspect.currentframe()
        while frame and frame is not self._caller:
            frames.append((frame.f_code.co_filename, frame.f_lineno))
            frame = frame.f_back
        return user_frame(frames[::-1])
