"""Times calls of a function, in milliseconds."""

import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensmith.core.extras import require
from tensmith.errors import TensmithError

_SUMMARIES: dict[str, Callable[[list[float]], Any]] = {
    "min": min,
    "max": max,
    "mean": statistics.fmean,
    "median": statistics.median,
    "all": list,
}


def do_bench(
    fn: Callable[[], object],
    warmup: float = 25,
    rep: float = 100,
    grad_to_none: Sequence[Any] | None = None,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
) -> Any:
    """The milliseconds that `fn()` takes, over `rep` milliseconds that follow `warmup` ones.

    It gives the `quantiles` if there are any, and else the summary that `return_mode` names.
    """
    if return_mode not in _SUMMARIES:
        raise TensmithError(
            f"return_mode must be one of {', '.join(_SUMMARIES)}, but is {return_mode!r}"
        )
    if quantiles is not None and not all(0 <= x <= 1 for x in quantiles):
        raise TensmithError(f"quantiles must be from 0 to 1, but are {list(quantiles)}")

    def clear_gradients() -> None:
        for tensor in () if grad_to_none is None else grad_to_none:
            tensor.grad = None

    fn()  # It may compile, or be the first to use a GPU.
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        require("triton", "gpu", "timing on a GPU")
        import triton.testing

        return triton.testing.do_bench(fn, warmup, rep, grad_to_none, quantiles, return_mode)
    times = time_calls(fn, warmup, rep, clear_gradients)
    if quantiles is None:
        return _SUMMARIES[return_mode](times)
    values = np.quantile(times, quantiles).tolist()
    return values[0] if len(values) == 1 else values


def time_calls(
    fn: Callable[[], object], warmup: float, rep: float, prepare: Callable[[], None]
) -> list[float]:
    """The time of each call on the CPU, of one at least. `prepare` precedes each, untimed."""
    _repeat(fn, warmup, prepare)
    return _repeat(fn, rep, prepare)


def _repeat(fn: Callable[[], object], duration: float, prepare: Callable[[], None]) -> list[float]:
    deadline = time.perf_counter() + duration / 1000
    times: list[float] = []
    while not times or time.perf_counter() < deadline:
        prepare()
        start = time.perf_counter()
        fn()
        times.append(1000 * (time.perf_counter() - start))
    return times
