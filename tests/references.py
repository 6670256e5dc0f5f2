"""What a model's results should be, and how far rounding may move each of their elements.

The model runs in float64, and then again with a little noise on the operands of every operator.
An element that comes from large terms which cancel moves far, and one from small terms does not.
"""

from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from tensmith.graph.interpreter import by_definition, interpret

NOISE = 2.0**-17  # It leaves room for long sums, and for functions that are a few bits off.
TRIALS = 6

# These do not round, and noise would take their results over a jump.
_JUMPS = {"round", "floor", "ceil", "trunc", "sign", "fmod", "remainder", "floor_divide"}
# These have terms that cancel inside them, of about this size.
_HIDDEN_TERMS = {"gelu": torch.abs, "log_softmax": torch.ones_like}


class Reference(NamedTuple):
    eager: np.ndarray  # in the model's own type
    exact: np.ndarray
    spread: np.ndarray

    @classmethod
    def of(cls, value):
        """A plain array comes with no spread."""
        return value if isinstance(value, cls) else cls(value, value, np.zeros(value.shape))

    def flat(self):
        return Reference(*(x.reshape(-1) for x in self))


def arrays_of(results):
    return [x.detach().numpy() for x in tree_leaves(results) if isinstance(x, torch.Tensor)]


def eager(model, *inputs, with_spread=True):
    """A `Reference` for each result. A test for equality needs no spread."""
    with torch.no_grad():
        results = arrays_of(model(*(x.clone() for x in inputs)))
    if not with_spread:
        return [Reference.of(x) for x in results]
    return _with_spreads(results, lambda noise: in_float64(model, inputs, noise))


def interpreted(graph, arrays):
    """A `Reference` for each result of a graph that eager cannot run, such as a quantised one."""

    def run(noise):
        def shaken(x):
            is_real = noise and x.dtype == np.float32 and np.isfinite(x).all()
            return x + noise(x).astype(x.dtype) if is_real else x

        def compute(node, resolve, operands):
            return by_definition(node, resolve, list(map(shaken, operands)))

        return interpret(graph, arrays, compute)

    return _with_spreads(run(None), run)


def _with_spreads(results, run):
    """`run` takes None, or a function that gives the noise for an array."""
    exact = run(None)
    spreads = [np.zeros(x.shape) for x in exact]
    for seed in range(TRIALS):
        for size in (NOISE, -NOISE):  # One of the two gets past a ReLU.
            for spread, x, moved in zip(spreads, exact, run(_normal(seed, size)), strict=True):
                np.maximum(spread, distance(moved, x), out=spread)
    return [Reference(*parts) for parts in zip(results, exact, spreads, strict=True)]


def distance(a, b):
    """Zero where either is not finite."""
    with np.errstate(all="ignore"):
        return np.nan_to_num(np.abs(a.astype(float) - b.astype(float)), posinf=0)


def expected_errors(model, inputs, precision):
    """By result, the relative error when all tensors have the noise of this precision."""
    rng = np.random.default_rng(0)

    def noise(x):
        span = x.max(initial=0) - x.min(initial=0)
        step = {"int8": span / 255, "bf16": x * 2.0**-7}[precision]
        return step * rng.uniform(-0.5, 0.5, x.shape)

    def copied(*inputs):  # so that the results get noise too
        return tree_map(torch.clone, model(*inputs))

    exact = in_float64(model, inputs)
    trials = zip(*(in_float64(copied, inputs, noise) for _ in range(TRIALS)), strict=True)
    return [
        float(np.sqrt(np.mean(np.square(np.stack(moved) - x)) / np.mean(np.square(x))))
        for x, moved in zip(exact, trials, strict=True)
    ]


def in_float64(model, inputs, noise=None):
    # PyTorch's own branches and loops would trace the mode.
    plain = mock.patch.multiple(torch, cond=_cond, while_loop=_while_loop)
    wide = [_widened(x.detach().clone()) for x in inputs]
    with torch.no_grad(), plain, _InFloat64(noise):
        results = model(*wide)
    return arrays_of(results)


def _normal(seed, size):
    rng = np.random.default_rng(seed)
    return lambda x: x * (size * rng.standard_normal(x.shape))


class _InFloat64(TorchFunctionMode):
    def __init__(self, noise):
        super().__init__()
        self.noise = noise

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "").removeprefix("__").removesuffix("__")
        args, kwargs = tree_map(_widened, (args, kwargs or {}))
        result = tree_map(_widened, function(*args, **kwargs))
        if not self.noise or name in _JUMPS or not _is_computed(result, (args, kwargs)):
            return result
        shaken_args, shaken_kwargs = tree_map(self._shaken, (args, kwargs))
        result = tree_map(_widened, function(*shaken_args, **shaken_kwargs))
        if name in _HIDDEN_TERMS:
            terms = _HIDDEN_TERMS[name](args[0])
            return result + (self._shaken(terms) - terms)
        return result

    def _shaken(self, x):
        if not _is_wide(x):
            return x
        noise = self.noise(np.nan_to_num(x.detach().numpy(), posinf=0, neginf=0))
        return torch.where(x == 0, x, x + torch.as_tensor(noise))  # -0 keeps its sign.


def _widened(x):
    if isinstance(x, torch.Tensor) and x.dtype == torch.float32:
        return x.double()
    return torch.float64 if x is torch.float32 else x


def _is_wide(x):
    return isinstance(x, torch.Tensor) and x.dtype == torch.float64


def _is_computed(result, operands):
    """Not a view, a write in place or an integer."""
    old = {x.untyped_storage().data_ptr() for x in tree_leaves(operands) if _is_wide(x)}
    new = [x.untyped_storage().data_ptr() for x in tree_leaves(result) if _is_wide(x)]
    return bool(new) and old.isdisjoint(new)


def _cond(flag, then, otherwise, operands=()):
    return (then if flag else otherwise)(*operands)


def _while_loop(goes_on, step, values):
    while goes_on(*values):
        values = step(*values)
    return values
