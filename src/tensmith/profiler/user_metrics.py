"""Checks the metrics that users give to scopes and to kernels."""

import numbers
from collections.abc import Mapping
from typing import Any

from tensmith.errors import TensmithError
from tensmith.profiler import tree
from tensmith.profiler.tree import RESERVED, Launch, Value


def checked_metrics(metrics: object) -> dict[str, Value]:
    if not isinstance(metrics, Mapping):
        raise TensmithError(f"a scope's metrics must be a dict, got {type(metrics).__name__}")
    checked: dict[str, Value] = {}
    for name, value in metrics.items():
        if not isinstance(name, str) or RESERVED.fullmatch(tree.bare_name(name)):
            raise TensmithError(f"{name!r} cannot be the name of a scope's metric")
        if hasattr(value, "tolist"):  # of NumPy or PyTorch
            value = value.tolist()
            value = value[0] if isinstance(value, list) and len(value) == 1 else value
        is_work = name.startswith((tree.FLOPS, tree.BYTES))
        if isinstance(value, numbers.Real):
            if _is_finite(value):  # A loss may be NaN, which is no cause to stop.
                checked[name] = _plain(value)
        elif isinstance(value, str) and not is_work:
            checked[name] = value
        elif _is_vector(value) and not is_work:
            if all(map(_is_finite, value)):
                checked[name] = tuple(map(_plain, value))
        else:
            raise TensmithError(f"metric {name!r} must be a number, got {value!r:.80}")
    return checked


def described_launch(metadata: Mapping[str, Any]) -> Launch:
    """From a kernel's `launch_metadata`. As in Proton, only its name and its numbers count."""
    if not isinstance(metadata["name"], str):
        raise TensmithError(f"a launch's name must be a string, got {metadata['name']!r:.80}")
    numeric = {
        name: value
        for name, value in metadata.items()
        if isinstance(value, numbers.Real) or hasattr(value, "tolist")
    }
    return Launch(metadata["name"], checked_metrics(numeric))


def _is_vector(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(x, numbers.Real) for x in value)


def _is_finite(number: Any) -> bool:
    return bool(abs(number) < 1e99)


def _plain(number: Any) -> int | float:
    is_whole = isinstance(number, numbers.Integral) and abs(int(number)) < 2**53
    return int(number) if is_whole else float(number)
