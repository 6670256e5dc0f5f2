"""The current thread's stacks of scopes, of states and of Python frames."""

import re
import sys
from contextvars import ContextVar
from types import FrameType
from typing import TypeAlias

Names: TypeAlias = tuple[str, ...]  # the outermost first

DEEPEST = 100  # scopes, and as many calls; what is further in counts as the last of those

# A thread starts in no scope, and an asyncio task in those of its maker.
SCOPES: ContextVar[Names] = ContextVar("scopes", default=())
STATES: ContextVar[Names] = ContextVar("states", default=())

FRAME_FORMATS = ("full", "file_function_line", "function_line", "file_function")
# Older versions of Proton put the function before the line.
_FRAME = re.compile(r"(?:.*/)?(?P<file>[^/]*):(?P<place>\d+@(?P<new>.+)|(?P<old>[^:]+)@\d+)")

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


def shortened_frame(name: str, form: str) -> str:
    """A node's name in one of the `FRAME_FORMATS`, if it is that of a Python frame."""
    match = None if form == "full" else _FRAME.fullmatch(name)
    if match is None:
        return name
    if form == "file_function":
        return f"{match['file']}@{match['new'] or match['old']}"
    return match["place"] if form == "function_line" else f"{match['file']}:{match['place']}"
