"""`tensmith profile`."""

import argparse
import atexit
import os
import signal
import sys
import warnings
import zipfile
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

from tensmith.cli.inputs import load_call
from tensmith.cli.scripts import check_script, run_script
from tensmith.cli.terminal import note, say
from tensmith.cli.timing import burst
from tensmith.core.extras import require
from tensmith.core.units import counted
from tensmith.errors import TensmithError
from tensmith.profiler import scope
from tensmith.profiler.attaching import AfterImport
from tensmith.profiler.recorder import RECORDER
from tensmith.profiler.recording import Recording
from tensmith.profiler.sessions import check_backend
from tensmith.runtime.instruments import ByteCount, Listing, instruments

_CALLS = 50


def main(arguments: argparse.Namespace) -> None:
    words: list[str] = arguments.target
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        raise TensmithError("name what to profile: SCRIPT.py, pytest or FILE.tsm")
    if arguments.gpu and arguments.instrument != "print-mem-spaces":
        raise TensmithError("--target is for --instrument=print-mem-spaces")
    if Path(words[0]).suffix.lower() == ".tsm" or _holds_model(Path(words[0])):
        if arguments.instrument:
            raise TensmithError("--instrument works as kernels are built: give it a script")
        inputs = arguments.parse_options(words[1:], arguments)
        _profile_artifact(words[0], inputs, arguments)
        return
    if arguments.calls or arguments.threads or arguments.entry:
        raise TensmithError("--entry, --calls and --threads are for a .tsm file, not for a script")
    _profile_script(words, arguments)


def _holds_model(path: Path) -> bool:
    """Whether it is a `.tsm` file under any name: those are zips, and no script is."""
    return path.is_file() and zipfile.is_zipfile(path)


def _recording(arguments: argparse.Namespace, is_outermost: bool) -> Recording:
    check_backend(arguments.backend, arguments.mode)
    return Recording(
        arguments.name, arguments.context, arguments.data, arguments.hook, is_outermost
    )


def _profile_script(words: Sequence[str], arguments: argparse.Namespace) -> None:
    """The profile is written as Python exits, after the script's threads and exit handlers."""
    check_script(words[0])
    recording = _recording(arguments, is_outermost=True)
    _instrument(arguments)
    _swap_handlers(signal.SIG_DFL, _write_and_die)
    os.register_at_fork(after_in_child=partial(_swap_handlers, _write_and_die, signal.SIG_DFL))
    on_exit = ExitStack()
    atexit.register(on_exit.close)
    RECORDER.begin(recording)
    try:
        sys.exit(run_script(words))
    except KeyboardInterrupt:  # Python ends by that signal itself, so that a shell stops too.
        on_exit.callback(_write_and_die, signal.SIGINT, None)
        raise


def _instrument(arguments: argparse.Namespace) -> None:
    if arguments.instrument == "count-mem":
        if arguments.data == "trace":
            raise TensmithError("count-mem adds to a tree, and not to a trace: leave out --data")
        instruments.append(ByteCount())
    elif arguments.instrument:
        listing = Listing(note, arguments.gpu)
        if arguments.gpu:
            require("torch", "gpu", "--target")
            require("triton", "gpu", "--target")
            _watch_triton(listing)
        else:
            sys.meta_path.insert(0, AfterImport("triton", partial(_watch_triton, listing)))
        instruments.append(listing)
        warnings.showwarning = lambda *args, **kwargs: None  # Standard error is for the rows.


def _watch_triton(listing: Listing) -> None:
    from tensmith.targets.gpu.accesses import sites_of
    from tensmith.targets.gpu.launch_hook import watch_launches

    watch_launches(listing.gpu, lambda name, compiled: listing.add([name], sites_of(compiled)))


def _swap_handlers(old: Any, new: Any) -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == old:
            signal.signal(number, new)


def _write_and_die(number: int, frame: FrameType | None) -> None:
    try:
        RECORDER.end(RECORDER.recordings)
        sys.stdout.flush()
    finally:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


def _profile_artifact(path: str, files: Sequence[str], arguments: argparse.Namespace) -> None:
    recording = _recording(arguments, is_outermost=False)
    call = load_call(path, arguments, files or None)
    burst(call.run)  # until the caches are warm and the threads have cores
    calls, each = arguments.calls or _CALLS, scope(Path(path).stem)
    RECORDER.begin(recording)
    try:
        for _ in range(calls):
            with each:
                call.run()
    finally:
        RECORDER.end([recording])
    threads = counted(call.executable.threads, "thread")
    say(f"Wrote {recording.path.name}, of {counted(calls, 'call')} on {threads}{call.where}.")
    if recording.path.suffix == ".hatchet":
        say("`tensmith view` shows it.")
