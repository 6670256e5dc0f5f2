"""Builds an entry's samples into one library, and compares each with eager."""

import copy
import functools
import random
import re
import warnings
from unittest import mock

import torch
from torch.testing._internal import common_methods_invocations
from torch.utils._pytree import tree_flatten, tree_leaves

import tensmith
from opinfo import distributions, spectra

ENTRIES = {entry.full_name: entry for entry in common_methods_invocations.op_db}
HALVES = (torch.float16, torch.bfloat16)
# Of an element, and of the largest element of its tensor.
TOLERANCES = {
    torch.float64: (1e-11, 1e-12),
    torch.float32: (2e-5, 1e-5),
    torch.complex128: (1e-11, 1e-12),
    torch.complex64: (2e-5, 1e-5),
    torch.float16: (4e-3, 4e-3),
    torch.bfloat16: (3e-2, 3e-2),
}


def names_for(dtype):
    return [name for name, entry in ENTRIES.items() if dtype in entry.supported_dtypes("cpu")]


def check_entry(name, dtype, count, dynamic=False):
    """Why samples are refused, which is nothing if all are native. A wrong answer raises."""
    # Some entries reseed the generators around the operator, which cannot be traced.
    unseeded = mock.patch.object(
        common_methods_invocations, "wrapper_set_seed", lambda op, *args, **kw: op(*args, **kw)
    )
    with warnings.catch_warnings(action="ignore"), unseeded:
        samples = _draw(ENTRIES[name], dtype, count)
        if not samples:
            return {"PyTorch has no samples that it can run itself"}
        if _attempt(name, samples, dynamic) is None:
            return set()
        return {_attempt(name, [sample], dynamic) for sample in samples} - {None}


class Sample:
    def __init__(self, entry, sample):
        self.entry = entry
        self.leaves, self.structure = tree_flatten((sample.input, sample.args, sample.kwargs))
        self.tensors = [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    def run(self, tensors):
        tensors = iter(tensors)
        leaves = [next(tensors) if isinstance(x, torch.Tensor) else x for x in self.leaves]
        first, args, kwargs = self.structure.unflatten(leaves)
        return self.entry(first, *args, **kwargs)

    def fresh_tensors(self):
        is_dense = all(x.layout is torch.strided and not x.is_conj() for x in self.tensors)
        return copy.deepcopy([x.detach() for x in self.tensors]) if is_dense else self.tensors

    def in_float32(self):
        tensors = [x.float() if x.dtype in HALVES else x for x in self.fresh_tensors()]
        return self.run(tensors), tensors

    def in_float64(self):
        tensors = [x.double() if x.is_floating_point() else x for x in self.fresh_tensors()]
        return self.run(tensors), tensors

    @functools.cached_property
    def expected(self):
        """The results and the arguments afterwards, or None if eager raises."""
        tensors = self.fresh_tensors()
        try:
            return self.run(tensors), tensors
        except Exception:
            return None


def _draw(entry, dtype, count):
    samples = [Sample(entry, x) for x in entry.sample_inputs("cpu", dtype, set_seed=True)]
    random.Random(0).shuffle(samples)
    usable = (sample for sample in samples if sample.expected is not None)
    return [sample for sample, _ in zip(usable, range(count), strict=False)]


def _attempt(name, samples, dynamic):
    def model(arguments):
        return [sample.run(tensors) for sample, tensors in zip(samples, arguments, strict=True)]

    arguments = [sample.fresh_tensors() for sample in samples]
    axes = [[[torch.export.Dim.AUTO] * x.ndim for x in tensors] for tensors in arguments]
    try:
        fast = tensmith.compile(model, dynamic_shapes=(axes,) if dynamic else None)
        results = fast(arguments)
    except tensmith.TensmithError as error:
        assert "C compiler" not in str(error), error
        return gist(str(error))
    drawing = [x for x in samples if distributions.draws(lambda x=x: x.run(x.fresh_tensors()))]
    if drawing:
        _compare_draws(fast, model, samples, drawing)
    for sample, result, tensors in zip(samples, results, arguments, strict=True):
        if sample in drawing:
            continue
        ours, theirs = (_judged(sample, *pair) for pair in ((result, tensors), sample.expected))
        for number, (got, expected) in enumerate(zip(ours, theirs, strict=True)):
            try:
                _compare(got, expected, "empty" in name, sample)
            except AssertionError:
                is_conditioned = got.dtype == torch.float32 and spectra.is_judged_in_float64(name)
                if not (got.dtype in HALVES or is_conditioned) or got.dtype != expected.dtype:
                    raise
                # Some of eager's kernels round, or overflow, in 16 bits on the way.
                wider = sample.in_float64() if is_conditioned else sample.in_float32()
                _compare(got, _judged(sample, *wider)[number].to(got.dtype), False, sample)
    return None


def _compare_draws(fast, model, samples, drawing):
    def run(function):
        arguments = [sample.fresh_tensors() for sample in samples]
        triples = zip(samples, function(arguments), arguments, strict=True)
        return tree_leaves(
            [_judged(sample, *pair) for sample, *pair in triples if sample in drawing]
        )

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        ours, theirs = ([run(x) for _ in range(distributions.RUNS)] for x in (fast, model))
    for got, expected in zip(zip(*ours, strict=True), zip(*theirs, strict=True), strict=True):
        if expected[0] is None:
            assert got == expected
        else:
            distributions.compare(got, expected, *TOLERANCES.get(expected[0].dtype, ()))


def _judged(sample, result, tensors):
    name = sample.entry.full_name
    if name in ("topk", "kthvalue") and tensors[0].ndim:
        axis = sample.leaves[2] if len(sample.leaves) > 2 else -1
        result = _whichever_of_equals(tensors[0], axis, *result)
    return tree_leaves((spectra.invariants(name, result), tensors))


def _whichever_of_equals(x, axis, values, indices):
    """Eager takes any of equal elements. So indices give way to their elements and repeats."""
    places = indices if indices.ndim == x.ndim else indices.unsqueeze(axis)
    repeats = places.sort(axis).values.diff(dim=axis) == 0
    return values, torch.zeros_like(indices), x.gather(axis, places), repeats


def _compare(got, expected, is_uninitialised, sample):
    if not isinstance(expected, torch.Tensor):
        assert got == expected
        return
    if is_uninitialised:
        got, expected = got.zero_(), expected.clone().zero_()
    relative, absolute = TOLERANCES.get(expected.dtype, (0, 0))
    finite = expected[expected.isfinite()].cdouble().abs()
    scale = max(float(finite.max()) if finite.numel() else 0, 0.1)
    described = [tuple(x.shape) if isinstance(x, torch.Tensor) else x for x in sample.leaves]
    torch.testing.assert_close(
        got,
        expected,
        rtol=relative,
        atol=absolute * scale,
        equal_nan=True,
        msg=lambda text: f"{text}\nfor {described}",
    )


def gist(message):
    """The operator and the reason, without what varies from sample to sample."""
    head, *rows = message.splitlines()
    if head.endswith("cannot be compiled"):
        return rows[0].partition("(model)")[2].strip() or rows[0].split(maxsplit=2)[-1]
    if "Runtime assertion failed" in head:
        return "torch.export takes too low a bound for a size that depends on the data"
    if head.startswith("torch.export"):
        return "torch.export cannot trace it"
    return re.sub(r"argument \S+|'arguments[^']*'", "an argument", head)
