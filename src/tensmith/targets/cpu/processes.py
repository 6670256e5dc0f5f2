"""Runs commands side by side, and leaves none of their processes or files behind."""

import contextlib
import os
import selectors
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

_POLL_SECONDS = 0.05
_ABANDONED_SECONDS = 24 * 3600  # longer than any build, on any machine that shares the folder
_FOLDER_PREFIX = "tensmith-scratch."


def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """Also removes those that killed processes have left, which may hold a model's weights."""
    for folder in Path(tempfile.gettempdir()).glob(_FOLDER_PREFIX + "?" * 8):
        with contextlib.suppress(OSError):  # Another process is removing it too.
            status = folder.lstat()
            if status.st_uid == os.getuid() and status.st_mtime < time.time() - _ABANDONED_SECONDS:
                shutil.rmtree(folder)
    return tempfile.TemporaryDirectory(prefix=_FOLDER_PREFIX)


class _Job:
    def __init__(
        self, command: Sequence[str], environment: Mapping[str, str], folder: Path | None
    ) -> None:
        # In a group of its own, so that one signal also reaches a compiler driver's children.
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment,
            cwd=folder,
            process_group=0,
        )
        assert self.process.stdout is not None
        self.pipe = self.process.stdout
        self.output = bytearray()

    def read(self) -> None:
        if text := os.read(self.pipe.fileno(), 1 << 16):
            self.output += text
        else:
            self.process.wait()

    def drain(self) -> None:
        """What it printed just before it ended."""
        os.set_blocking(self.pipe.fileno(), False)
        self.output += self.pipe.read() or b""

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # The group is empty.
            os.killpg(self.process.pid, signal.SIGKILL)
        # The pipe ends when the group's last process has died, unless a daemon inherited it.
        with self.process, contextlib.suppress(subprocess.TimeoutExpired):
            self.output += self.process.communicate(timeout=2)[0]


def run_together(
    commands: Sequence[Sequence[str]], environment: Mapping[str, str], folder: Path | None = None
) -> list[str]:
    """Returns what each printed, or raises `CalledProcessError` for the first to fail."""
    unfinished: list[_Job] = []
    try:
        for command in commands:
            unfinished.append(_Job(command, environment, folder))
        jobs = list(unfinished)
        failed = _wait_for_failure(unfinished)
    finally:
        for job in unfinished:
            job.kill()
    if failed is not None:
        output = failed.output.decode(errors="replace")
        raise subprocess.CalledProcessError(failed.process.returncode, failed.process.args, output)
    return [job.output.decode(errors="replace") for job in jobs]


def _wait_for_failure(jobs: list[_Job]) -> _Job | None:
    """Removes each job as it succeeds, until one fails or none is left."""
    with selectors.DefaultSelector() as selector:
        for job in jobs:
            selector.register(job.pipe, selectors.EVENT_READ, job)
        while jobs:
            # With a timeout, because a killed driver's children would keep its pipe open.
            for key, _ in selector.select(_POLL_SECONDS):
                key.data.read()
            for job in [job for job in jobs if job.process.poll() is not None]:
                if job.process.returncode:
                    return job
                job.drain()
                jobs.remove(job)
                selector.unregister(job.pipe)
                job.pipe.close()
    return None
