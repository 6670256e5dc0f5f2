"""Runs commands side by side, and leaves none of their processes behind."""

import contextlib
import os
import selectors
import signal
import subprocess
from collections.abc import Mapping, Sequence

_POLL_SECONDS = 0.05


def run_together(commands: Sequence[Sequence[str]], environment: Mapping[str, str]) -> None:
    """Returns when all have succeeded, or raises `CalledProcessError` for the first to fail."""
    running: dict[subprocess.Popen[bytes], bytearray] = {}
    with selectors.DefaultSelector() as selector:
        try:
            for command in commands:
                # In a group of its own, so that one signal also reaches a driver's children.
                process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    env=environment,
                    process_group=0,
                )
                running[process] = bytearray()
                assert process.stdout is not None
                selector.register(process.stdout, selectors.EVENT_READ, process)
            while running:
                # Polled, because a killed driver's children would keep its pipe open.
                for key, _ in selector.select(_POLL_SECONDS):
                    if text := os.read(key.fd, 1 << 16):
                        running[key.data] += text
                    else:
                        key.data.wait()
                for process in [process for process in running if process.poll() is not None]:
                    assert process.stdout is not None
                    selector.unregister(process.stdout)
                    if process.returncode:
                        output = bytes(running[process]) + _stop(process)
                        del running[process]
                        raise subprocess.CalledProcessError(
                            process.returncode, process.args, output.decode(errors="replace")
                        )
                    del running[process]
                    process.stdout.close()
        finally:
            for process in running:
                _kill_group(process)
            for process in running:
                _last_output(process)


def _stop(process: subprocess.Popen[bytes]) -> bytes:
    _kill_group(process)
    return _last_output(process)


def _kill_group(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):  # It is empty already.
        os.killpg(process.pid, signal.SIGKILL)


def _last_output(process: subprocess.Popen[bytes]) -> bytes:
    """Reads to the end of the pipe, which comes when the last process of the group has died."""
    with process:
        try:
            return process.communicate(timeout=2)[0]
        except (subprocess.TimeoutExpired, ValueError):  # held by a daemon, or read already
            return b""
