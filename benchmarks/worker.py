"""One engine with one model, in a process of its own.

So none inherits another's threads, pinning or heap, and one that crashes
costs only its own row of the table.
"""

import functools
import multiprocessing
import os
import signal
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from benchmarks import models
from benchmarks.engines import ENGINES, Settings
from tensmith.cli.timing import burst, wait_until_idle

T = TypeVar("T")

# Workers are forked from a process that has made the slow imports and has run nothing.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload([__name__, "torch._dynamo", "transformers.modeling_utils"])


class EngineFailed(Exception):
    """An engine raised an error or ended its process."""


class Session:
    """The worker's side: it holds the engine, and `Worker.ask` calls its methods."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def prepare(self, engine: str, model: str, settings: Settings) -> None:
        torch.set_num_threads(settings.threads)
        self.workload = models.load(model, settings.batch)
        self.call = ENGINES[engine].prepare(self.workload, settings, self.folder)
        self.call(*self.workload.example)

    def results_on(self, calls: list[models.Inputs]) -> np.ndarray:
        return np.concatenate([np.array(np.asarray(self.call(*inputs))) for inputs in calls])

    def save(self) -> Path:
        path = self.folder / "model.tsm"
        self.call.save(path)  # type: ignore[attr-defined]
        return path

    def burst(self) -> list[float]:
        return burst(functools.partial(self.call, *self.workload.example))


class Worker:
    """The caller's side. A worker answers only when all its threads have gone to sleep."""

    def __init__(self, patience: float) -> None:
        self.patience = patience  # in seconds, for each answer
        self.folder = tempfile.TemporaryDirectory(prefix="tensmith-bench-")
        self.pipe, other_end = PROCESSES.Pipe()
        self.process = PROCESSES.Process(target=serve, args=(other_end, Path(self.folder.name)))
        self.process.start()
        other_end.close()

    def ask(self, method: Callable[..., T], *arguments: object) -> T:
        try:
            self.pipe.send((method, arguments))
            if not self.pipe.poll(self.patience):
                self.process.kill()
                raise EngineFailed(f"it gave no answer in {self.patience:.0f} s")
            answer: T | EngineFailed = self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            raise EngineFailed(f"its process ended with status {self.process.exitcode}") from None
        if isinstance(answer, EngineFailed):
            raise answer
        return answer

    def close(self) -> None:
        self.pipe.close()
        self.process.join(5)
        self.process.kill()
        self.process.join()
        self.folder.cleanup()


def serve(pipe: Connection, folder: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Every cache starts empty. Inductor keeps precompiled headers in the temporary folder.
    tempfile.tempdir = os.environ["TMPDIR"] = str(folder)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
    os.environ["TENSMITH_CACHE_DIR"] = str(folder / "tensmith")
    # The peers' warnings would bury the table.
    with (folder / "log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    session = Session(folder)
    while True:
        try:
            method, arguments = pipe.recv()
        except EOFError:
            return
        try:
            answer: Any = method(session, *arguments)
            if not wait_until_idle():
                raise RuntimeError("its threads do not stop spinning")
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            answer = EngineFailed(f"{type(error).__name__}: {first_line}")
        pipe.send(answer)
