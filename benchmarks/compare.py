"""Measures the engines on one model, taking turns."""

import statistics
import tempfile
import timeit
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

import tensmith
from benchmarks import models
from benchmarks.engines import ENGINES, OUR_FILE, OURS, Settings
from benchmarks.peak import peak_multiply_adds
from benchmarks.worker import EngineFailed, Session, Worker
from tensmith.cli.timing import wait_until_idle
from tensmith.profiler.roofline import measure_roofline
from tensmith.runtime.threads import default_threads

# A result further than this from eager's is wrong, and its speed does not count.
TOLERANCE = 1e-4
NARROW_TOLERANCE = 1.0  # for lower precisions, where only an error as large as the result is
PATIENCE = 300  # seconds, for each step of an engine


@dataclass
class Measurement:
    """One engine on one model. Whatever a failure kept from being measured is None."""

    error: float | None = None
    seconds: float | None = None  # the median of all calls
    turn_seconds: list[float] = field(default_factory=list)  # the median of each turn
    failure: str | None = None


@dataclass
class Comparison:
    model: str
    precision: str
    multiply_adds: int
    engines: dict[str, Measurement]
    peak: float = 0.0  # multiply-adds per second, measured between the turns as it drifts
    saved_error: float | None = None  # of Tensmith's file, like the next
    arena_over_live: float | None = None

    @property
    def valid_seconds(self) -> dict[str, float]:
        """The latency of each engine that gave the right result."""
        return {
            name: measured.seconds
            for name, measured in self.engines.items()
            if measured.seconds is not None and measured.failure is None
        }

    @property
    def fastest_peer(self) -> str | None:
        peers = {
            name: seconds
            for name, seconds in self.valid_seconds.items()
            if name not in (OURS, OUR_FILE)
        }
        return min(peers, key=peers.__getitem__, default=None)

    def speed_over_fastest_peer(self, engine: str) -> float | None:
        seconds, peer = self.valid_seconds, self.fastest_peer
        return seconds[peer] / seconds[engine] if peer and engine in seconds else None

    def share_of_peak(self, engine: str) -> float | None:
        seconds = self.valid_seconds.get(engine)
        return seconds and self.multiply_adds / seconds / self.peak


def compare(
    model: str,
    engines: Sequence[str],
    settings: Settings,
    turns: int,
    announce: Callable[[str], None],
) -> Comparison:
    workload = models.load(model, settings.batch)
    with torch.no_grad():
        unseen = [workload.unseen] if settings.precision == "fp32" else workload.held_out
        reference = np.concatenate([workload.module(*inputs).numpy() for inputs in unseen])
        check_reference(reference[: settings.batch], workload.module(*workload.example).numpy())
    engines = [name for name in engines if settings.precision in ENGINES[name].precisions]
    measurements = {name: Measurement() for name in engines}
    comparison = Comparison(model, settings.precision, models.multiply_adds(workload), measurements)
    wait_until_idle()

    @contextmanager
    def noting_failure(name: str) -> Iterator[None]:
        try:
            yield
        except EngineFailed as failure:
            measurements[name].failure = str(failure)
            del workers[name]

    with ExitStack() as stack:
        workers = {name: stack.enter_context(closing(Worker(PATIENCE))) for name in engines}

        def prepare(name: str) -> None:
            with noting_failure(name):
                workers[name].ask(Session.prepare, name, model, settings)

        announce(f"{model}: preparing {', '.join(engines)}")
        with ThreadPoolExecutor(default_threads()) as pool:
            list(pool.map(prepare, engines[::-1]))  # The last take longest.

        announce(f"{model}: timing")
        calls: dict[str, list[float]] = {name: [] for name in engines}
        for _ in range(turns):
            comparison.peak = max(comparison.peak, peak_in(settings))
            for name, worker in list(workers.items()):
                with noting_failure(name):
                    burst = worker.ask(Session.burst)
                    calls[name] += burst
                    measurements[name].turn_seconds.append(statistics.median(burst))

        for name, worker in list(workers.items()):
            measured = measurements[name]
            measured.seconds = statistics.median(calls[name])
            with noting_failure(name):
                results = worker.ask(Session.results_on, unseen)
                measured.error = error_of(results, reference, settings.precision, "its result")
                if name == OURS:
                    check_saved(comparison, worker.ask(Session.save), unseen, reference)
    return comparison


def peak_in(settings: Settings) -> float:
    """For a narrow type, that of a loop of our own dot product."""
    if settings.precision == "fp32":
        return peak_multiply_adds(settings.threads, trials=5)
    bits = {"int8": 8, "bf16": 16}[settings.precision]
    return measure_roofline([bits], settings.threads).flops[bits] / 2


def check_saved(
    comparison: Comparison, path: Path, unseen: list[models.Inputs], reference: np.ndarray
) -> None:
    loaded = tensmith.load(path)
    plan = loaded.entries["forward"]._executable.plan
    comparison.arena_over_live = plan.arena_bytes / plan.live_bytes
    result = np.concatenate([loaded(*(tensor.numpy() for tensor in inputs)) for inputs in unseen])
    comparison.saved_error = error_of(result, reference, comparison.precision, "the file's result")


def check_reference(reference: np.ndarray, on_other_inputs: np.ndarray) -> None:
    """Refuses a reference that a wrong engine could match."""
    if not np.isfinite(reference).all() or reference.std() < 1e-3:
        raise AssertionError("eager's result is not finite, or is all but constant")
    if relative_error(on_other_inputs, reference) < 100 * TOLERANCE:
        raise AssertionError("eager's result hardly depends on the inputs")


def relative_error(result: np.ndarray, reference: np.ndarray) -> float:
    if (result.shape, result.dtype) != (reference.shape, reference.dtype):
        raise EngineFailed(f"its result is {result.dtype} {result.shape}")
    if not np.isfinite(result).all():
        raise EngineFailed("its result is not finite")
    return float(np.abs(result - reference).max() / np.abs(reference).max())


def error_of(result: np.ndarray, reference: np.ndarray, precision: str, what: str) -> float:
    """In float32 it goes by the largest difference, and otherwise by their norm."""
    error, limit = relative_error(result, reference), TOLERANCE
    if precision != "fp32":
        difference = result.astype(np.float64) - reference
        error = float(np.linalg.norm(difference) / np.linalg.norm(reference.astype(np.float64)))
        limit = NARROW_TOLERANCE
    if error >= limit:
        raise EngineFailed(f"{what} is {error:.1e} from eager's, over the limit of {limit:.0e}")
    return error


def tiny_call_seconds(settings: Settings) -> float:
    """What it costs to call a loaded model that has next to nothing to compute."""
    inputs = torch.ones(1, 4)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tiny.tsm")
        tensmith.compile(torch.nn.Linear(4, 4).eval(), (inputs,)).save(path)
        loaded, array = tensmith.load(path, threads=settings.threads), inputs.numpy()
        calls = 1000
        return statistics.median(timeit.repeat(lambda: loaded(array), number=calls)) / calls
