"""Looks on while a model is traced, for what torch.export does not record."""

import inspect
import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from tensmith.frontend import internals
from tensmith.frontend.attributes import Attributes
from tensmith.frontend.problems import COLUMN_NOTE, SOURCE_NOTE, user_frame
from tensmith.frontend.recurrent import KINDS, STAND_INS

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
        self.attributes = Attributes()
        self.tensors: dict[int, Tensor] = {}
        self.reads_values = False  # of real tensors, into Python
        self._caller: FrameType | None = None

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():  # as it is for the inside of `torch.cond`
            return func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        # The overload for packed sequences has a list as its fourth argument.
        if name in KINDS and any(isinstance(x, bool) for x in args[3:4]):
            func = STAND_INS.get(func, func)
        for argument in (*args, *(kwargs or {}).values()):
            for item in argument if isinstance(argument, list | tuple) else (argument,):
                if isinstance(item, Tensor) and not internals.is_traced(item):
                    self.tensors[id(item)] = item
                    self.reads_values |= name in _READERS
        # Dynamo's graphs come with their notes.
        noted = fx.traceback.get_current_meta().get("custom", {}).get(SOURCE_NOTE)
        with fx.traceback.annotate({SOURCE_NOTE: noted} if noted else self._notes()):
            return func(*args, **(kwargs or {}))

    @contextmanager
    def recording(self, caller: FrameType | None) -> Iterator[None]:
        """`caller` is the frame that calls the model."""
        thread, self._caller = threading.current_thread(), caller

        def see(module: nn.Module, args: Any) -> None:
            if not torch.compiler.is_dynamo_compiling() and threading.current_thread() is thread:
                self.attributes.note(module)

        with nn.modules.module.register_module_forward_pre_hook(see), self:
            yield

    def _notes(self) -> dict[str, Any]:
        frames: dict[tuple[str, int], FrameType] = {}
        frame = inspect.currentframe()
        while frame and frame is not self._caller:
            frames.setdefault((frame.f_code.co_filename, frame.f_lineno), frame)
            frame = frame.f_back
        place = user_frame(list(frames)[::-1])
        return {SOURCE_NOTE: (*place, None), COLUMN_NOTE: _column(frames.get(place))}


def _column(frame: FrameType | None) -> int:
    """Of the call that a frame is in, from 1, or 0 if Python has kept none."""
    if frame is None:
        return 0
    _, _, start, _ = next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    return 0 if start is None else start + 1
