"""The current thread's stack of scopes and of Python frames."""

import sys
from contextvars import ContextVar
from types import FrameType
from typing import TypeAlias

Names: TypeAlias = tuple[str, ...]  # the outermost first

DEEPEST = 100  # scopes, and as many calls; what is further in counts as the last of those

# A thread starts in no scope, and an asyncio task in those of its maker.
SCOPES: ContextVar[Names] = ContextVar("scopes", default=())

_MACHINERY = (
    "tensmith",
    "torch",
    "importlib",
    "runpy",
    "contextlib",
    "threading",
    "_pytest",
    "pluggy",
)


def python_frames() -> Names:
    """The user's frames on the stack, spelled as in Proton."""
    frames: list[str] = []
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__") != "tensmith.cli.scripts":
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _MACHINERY:
            frames.append(f"{frame.f_code.co_filename}:{frame.f_lineno}@{frame.f_code.co_name}")
        frame = frame.f_back
    return tuple(reversed(frames[-DEEPEST:]))
