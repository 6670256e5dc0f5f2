"""Where the time goes, by your own scopes and the model's modules. See docs/profiler.md."""

import os

from tensmith.profiler.recorder import RECORDER
from tensmith.profiler.recording import Recording
from tensmith.profiler.scopes import scope

__all__ = ["activate", "deactivate", "finalize", "scope", "start"]


def start(
    name: str | os.PathLike[str] = "tensmith", *, context: str = "shadow", data: str = "tree"
) -> None:
    """Starts a profile, for `NAME.hatchet` or, as a trace, for `NAME.chrome_trace`."""
    RECORDER.begin(Recording(name, context, data))


def finalize() -> None:
    """Ends what `start` has begun, and writes it. If you never call this, Python's exit does."""
    RECORDER.end([recording for recording in RECORDER.recordings if not recording.is_outermost])


def deactivate() -> None:
    """Stops the clock and records nothing, in any thread, until `activate`."""
    RECORDER.set_active(False)


def activate() -> None:
    RECORDER.set_active(True)
