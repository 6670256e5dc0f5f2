"""Proton's `context.depth`."""

from tensmith.profiler.recorder import RECORDER
from tensmith.profiler.stacks import SCOPES


def depth(session: int | None = 0) -> int | None:
    """How many scopes this thread is in, or None if no profile is running."""
    if not RECORDER.recordings:
        return None
    RECORDER.select(session)
    return len(SCOPES.get())
