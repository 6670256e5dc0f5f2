"""Compares the gradients of an entry's samples, in float32, with eager's in float64."""

import random
import warnings
from unittest import mock

import torch
from torch.testing._internal import common_methods_invocations
from torch.utils._pytree import tree_leaves

import tensmith
from opinfo import distributions, harness, record, spectra

SAMPLES = 6
TOLERANCE = 1e-4  # of the largest element
# Beyond that, an element may be this many times as far off as eager's is in float32.
MARGIN = 4


def differentiable():
    return [
        name
        for name in harness.names_for(torch.float32)
        if name not in record.known_gaps()
        and harness.ENTRIES[name].supports_autograd
        and torch.float32 in harness.ENTRIES[name].supported_backward_dtypes("cpu")
    ]


def check_entry(name, count=SAMPLES):
    """Why samples are refused, which is nothing if all are native. A wrong gradient raises."""
    unseeded = mock.patch.object(
        common_methods_invocations, "wrapper_set_seed", lambda op, *args, **kw: op(*args, **kw)
    )
    with warnings.catch_warnings(action="ignore"), unseeded, torch.enable_grad():
        samples = _draw(harness.ENTRIES[name], count)
        if not samples or _attempt(name, samples) is None:
            return set()
        return {_attempt(name, [sample]) for sample in samples} - {None}


def _draw(entry, count):
    drawn = entry.sample_inputs("cpu", torch.float32, requires_grad=True, set_seed=True)
    samples = [harness.Sample(entry, x) for x in drawn]
    random.Random(0).shuffle(samples)
    usable = (x for x in samples if _has_gradients(x))
    return [sample for sample, _ in zip(usable, range(count), strict=False)]


def _has_gradients(sample):
    """Random numbers differ from eager's, so tests/training has their gradients."""
    try:
        found = _gradients(sample.entry.full_name, [sample], _in_eager([sample]), torch.float32)
    except Exception:
        return False
    return found and not distributions.draws(lambda: sample.run(sample.fresh_tensors()))


def _in_eager(samples):
    def model(arguments):
        pairs = zip(samples, arguments, strict=True)
        return [sample.run([x.clone() for x in tensors]) for sample, tensors in pairs]

    return model


def _gradients(name, samples, model, dtype):
    def leaf(x, like):
        x = x.to(dtype) if x.dtype == torch.float32 else x
        return x.requires_grad_(like.requires_grad)

    arguments = [list(map(leaf, x.fresh_tensors(), x.tensors)) for x in samples]
    leaves = [x for x in tree_leaves(arguments) if x.requires_grad]
    results = tree_leaves([spectra.invariants(name, x) for x in model(arguments)])
    ends = {n: x for n, x in enumerate(results) if getattr(x, "requires_grad", False)}
    seeds = [
        torch.randn(x.shape, generator=torch.Generator().manual_seed(n)).to(x.dtype)
        for n, x in ends.items()
    ]
    found = torch.autograd.grad(list(ends.values()), leaves, seeds, allow_unused=True)
    return [torch.zeros_like(x) if y is None else y for x, y in zip(leaves, found, strict=True)]


def _attempt(name, samples):
    model = _in_eager(samples)
    try:
        ours = _gradients(name, samples, tensmith.compile(model), torch.float32)
    except tensmith.TensmithError as error:
        assert "C compiler" not in str(error), error
        return harness.gist(str(error))
    narrow = _gradients(name, samples, model, torch.float32)
    try:
        wide = _gradients(name, samples, model, torch.float64)
    except RuntimeError:  # The sample names a dtype.
        wide = narrow
    for got, eager, exact in zip(ours, narrow, wide, strict=True):
        assert (got.shape, got.dtype) == (eager.shape, eager.dtype)
        finite = exact[exact.isfinite()].abs()
        scale = max(float(finite.max()) if finite.numel() else 0, 0.1)
        noise = (eager - exact).abs().nan_to_num(0, 0, 0)
        allowed = TOLERANCE * scale + MARGIN * (noise.max() if noise.numel() else 0)
        is_right = ((got - exact).abs() <= allowed) | got.isclose(eager, equal_nan=True)
        assert is_right.all(), f"not close: {got[~is_right][:4]} for {exact[~is_right][:4]}"
    return None
