"""Identifies the activation that some elementwise nodes compute, by evaluating them.

So it does not matter how the model, or a decomposition, has spelled it.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from tensmith.core.dtypes import FLOAT32, FLOAT64, Array
from tensmith.graph import ops
from tensmith.graph.ir import Node
from tensmith.passes.quantised_values import known

Settings: TypeAlias = dict[str, Any]

_MAX_NODES = 16
_FAR = 1e30
_PROBES = np.concatenate([np.linspace(0, 12, 97), np.geomspace(1e-4, 1e9, 53), [_FAR]])


def _rounded(function: Any) -> Callable[[Array], Array]:
    """The function in float64, rounded to the operand's type, so alike on every machine."""
    return lambda x: np.asarray(np.vectorize(function)(x.astype(FLOAT64)), x.dtype)


_exp, _expm1, _log, _tanh, _erfc = map(_rounded, (np.exp, np.expm1, np.log, np.tanh, math.erfc))


def _gelu(x: Array, approximate: bool) -> Any:
    if not approximate:
        return 0.5 * x * _erfc(x * -math.sqrt(0.5))
    cube = _rounded(lambda y: y**3)(x)
    return 0.5 * x * (1 + _tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * cube)))


# By TFLite's names, but for a clamp, which has several. In float32 they round as its tables do.
ACTIVATIONS: dict[str, Callable[..., Array]] = {
    "CLAMP": lambda x, low, high: x.clip(low, high),
    "LEAKY_RELU": lambda x, alpha: np.where(x < 0, alpha * x, x),
    "LOGISTIC": lambda x: 1 / (1 + _exp(-x)),
    "TANH": _tanh,
    "HARD_SWISH": lambda x: x * (x + 3).clip(0, 6) / 6,
    "ELU": lambda x: _expm1(np.minimum(x, 0)) + np.maximum(x, 0),
    "GELU": _gelu,
}
# All that TFLite tabulates in floats. Its logarithm of 0 or less is the lowest result.
TABULATED = ACTIVATIONS | {"EXP": _exp, "LOG": lambda x: _log(np.maximum(x, 0))}


def evaluate(nodes: Sequence[Node], source: Node, value: Array) -> Array:
    """The last of the nodes, which read only each other, the source and constants."""
    values = {source: value}
    with np.errstate(all="ignore"):
        for node in nodes:
            operands = (values[x] if x in values else _constant(x) for x in node.operands)
            values[node] = node.op.evaluate(operator.index, *operands)
    return values[nodes[-1]]


def _constant(node: Node) -> Array:
    return node.op.evaluate(operator.index, *map(_constant, node.operands))


def functions_of_one(
    result: Node, position: Callable[[Node], int]
) -> Iterator[tuple[Node, list[Node]]]:
    """Each tensor of which `result` is an elementwise function, with the nodes between them."""
    nodes, read = list[Node](), {result}
    while len(nodes) < _MAX_NODES:
        node = max(read, key=position)
        if not isinstance(node.op, ops.Elementwise) or node.shape != result.shape:
            return
        constants = {x: value for x in node.operands if (value := known(x)) is not None}
        read = (read | set(node.operands)) - {node, *constants}
        if not read or any(value.size != 1 for value in constants.values()):
            return
        nodes.insert(0, node)
        if len(read) == 1 and (source := min(read, key=position)).type == result.type:
            yield source, list(nodes)


def identify(source: Node, nodes: Sequence[Node]) -> tuple[str, Settings] | None:
    # A function may do something else at or near one of its constants.
    own = [float(x.item()) for node in nodes for x in map(known, node.operands) if x is not None]
    sizes = np.append(_PROBES, np.outer(np.abs(own), [0.99, 1, 1.01]))
    sizes = sizes[sizes <= _FAR]
    probes = np.append([-1, -_FAR, _FAR], [sizes, -sizes]).astype(FLOAT32)
    values = evaluate(nodes, source, probes).reshape(-1).astype(FLOAT64)
    low, high = (
        x if abs(x) < _FAR / 2 else math.copysign(math.inf, x) for x in values[1:3].tolist()
    )
    guesses: dict[str, list[Settings]] = {
        "CLAMP": [{"low": low, "high": high}],
        "LEAKY_RELU": [{"alpha": -values[0].item()}] * bool(0 < -values[0] < 1),
        "GELU": [{"approximate": False}, {"approximate": True}],
    }
    with np.errstate(all="ignore"):
        for kind, function in ACTIVATIONS.items():
            slack = 0 if kind in ("CLAMP", "LEAKY_RELU") else 2e-6
            for settings in guesses.get(kind, [{}]):
                if np.allclose(values, function(probes.astype(FLOAT64), **settings), 1e-6, slack):
                    return kind, settings
    return None
