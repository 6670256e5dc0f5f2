"""The context that torch.export runs in, which turns its failures into our errors."""

import re
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from tensmith.core.forking import delaying_forks, fork_safe
from tensmith.errors import TensmithError
from tensmith.frontends.torch import internals, openmp
from tensmith.frontends.torch.problems import raised_at
from tensmith.frontends.torch.untraceable import traceable_libraries

_ADVICE = (
    "A branch or loop on a tensor's value can be written with torch.where, torch.cond or "
    "torch.while_loop, and int(x) as x.item(). "
    'torch.compile(model, backend="tensmith") leaves such lines to Python.'
)
_LOCK = fork_safe(threading.RLock())
openmp.end_workers_before_forks()


@contextmanager
def tracing_lock() -> Iterator[None]:
    """torch.export keeps global state and puts fake tensors in the model, so no fork may come."""
    with _LOCK, delaying_forks():
        yield


class ModelFailed(Exception):
    """Carries the model's error past torch.export, which would print a graph for some kinds."""


@contextmanager
def tracing(weights: Iterable[Tensor]) -> Iterator[None]:
    """Inference, whatever mode the caller is in, with export's failures as errors of ours."""
    with (
        tracing_lock(),
        warnings.catch_warnings(),
        internals.quiet_tracer(),
        traceable_libraries(),
        internals.without_effect_token(internals.check_linalg_errors),
        internals.pooling_without_guards(),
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
