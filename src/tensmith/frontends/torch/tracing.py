"""The context that torch.export runs in, which turns its failures into our errors."""

import re
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from tensmith.core.forking import delaying_forks, fork_safe
from tensmith.errors import TensmithError
from tensmith.frontends.torch import internals, openmp
from tensmith.frontends.torch.problems import raised_at

_ADVICE = (
    "A branch or loop on a tensor's value can be written with torch.where, torch.cond or "
    'torch.while_loop. torch.compile(model, backend="tensmith") leaves such lines to Python.'
)


class _TracingLock:
    """A lock for torch.export, which keeps global state and puts fake tensors in the model.

    So one thread traces at a time, and no other forks meanwhile.
    """

    def __init__(self) -> None:
        self._lock = fork_safe(threading.RLock())
        self._held: list[ExitStack] = []

    def __enter__(self) -> None:
        with ExitStack() as stack:
            stack.enter_context(self._lock)
            stack.enter_context(delaying_forks())
            self._held.append(stack.pop_all())

    def __exit__(self, *error: object) -> None:
        self._held.pop().close()


TRACING = _TracingLock()
openmp.end_workers_before_forks()


class ModelFailed(Exception):
    """Carries the model's error past torch.export, which would print a graph for some kinds."""


@contextmanager
def tracing(weights: Iterable[Tensor]) -> Iterator[None]:
    """Inference, whatever mode the caller is in, with export's failures as errors of ours."""
    with (
        TRACING,
        warnings.catch_warnings(),
        internals.quiet_tracer(),
        internals.global_hooks_skipping_wrappers(),
        torch.inference_mode(any(weight.is_inference() for weight in weights)),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
    ):
        warnings.filterwarnings("ignore", category=FutureWarning, module="copyreg")
        # PyTorch's own recurrent layers refresh this list when they see fake tensors.
        warnings.filterwarnings("ignore", message=".*_flat_weights")
        try:
            yield
        except TensmithError:
            raise
        except Exception as caught:
            error = caught.__cause__ or caught if isinstance(caught, ModelFailed) else caught
            raise _cannot_trace(error) from error


def _cannot_trace(error: BaseException) -> TensmithError:
    paragraph = re.split(r"(?<!:)\n\n", str(error).strip())[0]  # A colon leads on to the next.
    reason = " ".join(paragraph.split())[:600]
    return TensmithError(
        f"torch.export cannot trace the model{raised_at(error)}: "
        f"{type(error).__name__}: {reason}\n{_ADVICE}"
    )
