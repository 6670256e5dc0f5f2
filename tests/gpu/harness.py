"""Runs a model's Triton against eager, and compiles it for GPUs that are not there."""

import copy
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter

import tensmith
from tensmith.targets.gpu import loading
from tensmith.targets.gpu.without_gpu import compile_for, interpret

# Of the largest magnitude in a result.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
BINARIES = {"cuda:90": "cubin", "hip:gfx942": "hsaco"}


def assert_same(results, references, tolerance=None):
    for got, expected in zip(tree_leaves(results), tree_leaves(references), strict=True):
        finite = expected.detach()[expected.isfinite()].double().abs()
        share = TOLERANCES.get(expected.dtype, 0) if tolerance is None else tolerance
        limit = share * (float(finite.max()) if finite.numel() else 0)
        torch.testing.assert_close(got, expected, rtol=0, atol=limit, equal_nan=True)


def check(model, *inputs, device="cpu", tolerance=None, **options):
    """Gives the compiled model."""
    model = copy.deepcopy(model).to(device) if isinstance(model, torch.nn.Module) else model
    inputs = [x.to(device) for x in inputs]
    with torch.no_grad(), torch.device(device):
        references = model(*inputs)
        fast = tensmith.compile(model, inputs, target="cuda", **options)
    assert any(x[x.isfinite()].any() for x in tree_leaves(references)), "the test shows nothing"
    assert_same(fast(*inputs), references, tolerance)
    return fast


def executable_of(fast):
    return fast._latest._runner


def compile_kernels(fast, target):
    """Triton's compiled form of each of the model's kernels."""
    executable, compiled = executable_of(fast), {}
    for launch in {launch.kernel: launch for launch in executable.module.launches}.values():
        kernel, arguments = (
            executable.names[launch.kernel],
            loading.example_arguments(launch.arguments),
        )
        compiled[launch.kernel] = compile_for(kernel, arguments, launch.options, target)
    return compiled


@contextmanager
def checked_accesses():
    """Triton's interpreter would follow any pointer. In here, each must lie in an argument."""
    spans, builder = [], interpreter.InterpreterBuilder
    load, store = builder.create_masked_load, builder.create_masked_store

    def launch(kernel, grid, args, kwargs):
        spans[:] = [(x.data_ptr(), x.nbytes) for x in args if isinstance(x, torch.Tensor)]
        interpret(kernel, grid, args, kwargs)

    def require_inside(pointers, mask):
        used = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        low, high = (int(used.min()), int(used.max())) if used.size else (None, None)
        assert low is None or any(at <= low and high < at + size for at, size in spans), "stray"

    def checked_load(self, pointers, mask, *rest):
        require_inside(pointers, mask)
        return load(self, pointers, mask, *rest)

    def checked_store(self, pointers, value, mask, *rest):
        require_inside(pointers, mask)
        return store(self, pointers, value, mask, *rest)

    with (
        mock.patch.object(loading, "interpret", launch),
        mock.patch.object(builder, "create_masked_load", checked_load),
        mock.patch.object(builder, "create_masked_store", checked_store),
    ):
        yield
