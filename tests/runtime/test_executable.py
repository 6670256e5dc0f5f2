import ctypes
import dataclasses
import gc
import os
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from runtime.handmade import (
    RUNTIME,
    lookup,
    lookup_inputs,
    lookup_model,
    make_artifact,
    offset_model,
    variants,
    with_fields,
)

from tensmith import TensmithError
from tensmith.runtime import executable, native, workspace
from tensmith.runtime.artifact import ABI_VERSION
from tensmith.runtime.executable import Executable
from tensmith.runtime.manifest import SizeRange, TensorSpec
from tensmith.targets.cpu.source import CSource
from tensmith.targets.cpu.toolchain import build_library

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def test_context_matches_the_header():
    checks = [f"sizeof(tsm_context) == {ctypes.sizeof(native.Context)}"]
    checks += [f"TSM_ABI_VERSION == {ABI_VERSION}"]
    checks += [f"TSM_WRONG_VERSION == {native.WRONG_VERSION}"]
    for name, _ in native.Context._fields_:
        offset = getattr(native.Context, name).offset
        checks.append(f"__builtin_offsetof(tsm_context, {name}) == {offset}")
    parts = tuple(f'_Static_assert({check}, "");' for check in checks)
    assert build_library(CSource((RUNTIME / "abi.h").read_text(), parts))


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_sizes_change_from_call_to_call(threads):
    model = Executable(lookup_model(), threads)
    for n in (3, 0, 1, 1000, 3, 300_000, 1000):
        inputs = lookup_inputs(n, seed=n)
        y, used = model.run(inputs)
        np.testing.assert_array_equal(y, lookup(*inputs), strict=True)
        np.testing.assert_array_equal(used, np.array(threads), strict=True)


def test_threads_asked_for_when_compiling():
    assert Executable(with_fields(offset_model(), threads=3)).threads == 3


def test_inputs_in_any_layout():
    unaligned = np.zeros(25, np.uint8)[1:].view(np.float32).reshape(2, 3)
    unaligned[:] = X
    read_only = np.frombuffer(X.tobytes(), np.float32).reshape(2, 3)
    swapped = X.astype(X.dtype.newbyteorder())
    layouts = [np.asfortranarray(X), X[::-1, ::-1], np.broadcast_to(X[0], (2, 3))]
    model = Executable(offset_model())
    for x in (unaligned, read_only, swapped, X.view(np.recarray), *layouts):
        np.testing.assert_array_equal(model.run([x])[0], np.array(x.tolist()) + 1)


def test_numpy_scalar_is_a_zero_dimensional_array():
    inputs = [*lookup_inputs(2)[:3], np.float32(5)]
    np.testing.assert_array_equal(Executable(lookup_model()).run(inputs)[0], lookup(*inputs))


def test_outputs_are_fresh():
    model = Executable(offset_model())
    (first,), (second,) = model.run([X]), model.run([-X])
    np.testing.assert_array_equal([first, second], [1 + X, 1 - X])


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([], "expected 1 input (x), got 0"),
        ([X.astype(float)], "input 'x': expected dtype float32, got float64"),
        ([X.view(np.int32)], "input 'x': expected dtype float32, got int32"),
        ([X.T], "input 'x': expected shape (2, 3), got (3, 2)"),
        ([X[None]], "input 'x': expected shape (2, 3), got (1, 2, 3)"),
        ([X.tolist()], "input 'x': expected a float32 array of shape (2, 3), got list"),
        ([np.ma.array(X, mask=X > 2)], "of shape (2, 3), got MaskedArray"),
    ],
)
def test_wrong_inputs(inputs, message):
    with pytest.raises(TensmithError, match=re.escape(message)):
        Executable(offset_model()).run(inputs)


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ((9, 9, 18), "dimension 0 of input 'index' (n): expected from 2 to 8, got 9"),
        ((1, 1, 2), "dimension 0 of input 'index' (n): expected from 2 to 8, got 1"),
        ((3, 4, 6), "input 'scale' (n): expected 3 like dimension 0 of input 'index', got 4"),
        ((3, 3, 7), "input 'pairs': expected shape (2*n,), which is (6,) in this call, got (7,)"),
    ],
)
def test_wrong_dynamic_sizes(lengths, message):
    model = Executable(with_fields(lookup_model(), sizes=(SizeRange("n", 2, 8),)))
    *vectors, gain = lookup_inputs(20)
    inputs = [vector[:length] for vector, length in zip(vectors, lengths, strict=True)]
    with pytest.raises(TensmithError, match=re.escape(message)):
        model.run([*inputs, gain])


def test_manifest_that_is_not_the_codes():
    with pytest.raises(TensmithError, match="disagree"):
        Executable(with_fields(offset_model(), outputs=(TensorSpec("y", "float32", (2, 2)),))).run(
            [X]
        )
    with pytest.raises(TensmithError, match="not supported"):
        Executable(with_fields(offset_model(), outputs=(TensorSpec("y", "object", (2, 3)),)))


def test_model_works_after_it_fails():
    model, inputs = Executable(lookup_model(), 2), lookup_inputs(50)
    with pytest.raises(TensmithError, match=r"^an index is out of range$"):
        model.run([inputs[0] + 1, *inputs[1:]])
    np.testing.assert_array_equal(model.run(inputs)[0], lookup(*inputs))


def test_code_for_another_abi():
    mislabelled = [dataclasses.replace(code, abi=1) for code in variants(lookup_model())]
    model = Executable(with_fields(lookup_model(), variants=mislabelled))
    with pytest.raises(TensmithError, match="another version of Tensmith"):
        model.run(lookup_inputs(1))


def test_steady_state_allocates_no_workspace(monkeypatch):
    model = Executable(lookup_model())
    model.run(lookup_inputs(40))
    monkeypatch.setattr(workspace, "aligned_bytes", None)
    monkeypatch.setattr(executable, "MAX_CACHED_SHAPES", 8)
    for n in range(40):
        assert len(model.run(lookup_inputs(n))[0]) == 2 * n
    assert len(model._sizes) <= 8


def test_calls_from_many_threads():
    model = Executable(lookup_model(), 3)

    def call(seed):
        inputs = lookup_inputs(2000 + seed % 5 * 3000, seed)
        return np.array_equal(model.run(inputs)[0], lookup(*inputs))

    with ThreadPoolExecutor(8) as callers:
        assert all(callers.map(call, range(400)))


def test_the_gil_is_released():
    text = """
    tsm_int tensmith_run(tsm_context *context) {
      volatile tsm_int *flag = context->tensors[0];
      tsm_int deadline = context->clock() + 20000000000;
      for (*flag = 1; *flag == 1;) if (context->clock() > deadline) return 1;
      return 0;
    }
    tsm_int tensmith_measure(const tsm_int *sizes, tsm_int *out) { return out[0] = out[1] = 0; }"""
    model = Executable(make_artifact(text, (TensorSpec("flag", "int64", ()),), ()))
    flag = np.zeros((), np.int64)
    with ThreadPoolExecutor(1) as caller:
        call = caller.submit(model.run, [flag])
        while not flag and not call.done():
            pass
        flag[()] = 2
        assert call.result() == []


def test_time_steps_gives_seconds():
    text = """
    tsm_int tensmith_run(tsm_context *context) {
      if (context->timings) context->timings[0] += 2000, context->timings[1] += 500;
      *(tsm_int *)context->tensors[0] = context->timings != 0;
      return 0;
    }
    tsm_int tensmith_measure(const tsm_int *sizes, tsm_int *out) { return out[0] = out[1] = 0; }"""
    outputs = (TensorSpec("timed", "int64", ()),)
    model = Executable(
        make_artifact(text, (), outputs, steps=variants(lookup_model())[0].plan.steps)
    )
    assert model.time_steps([]) == pytest.approx([2e-6, 5e-7])
    assert model.run([]) == [0]
    assert min(Executable(lookup_model()).time_steps(lookup_inputs(1000))) > 0


@pytest.mark.parametrize("from_memory", [True, False])
def test_code_is_its_own_and_leaves_nothing_behind(from_memory, monkeypatch, tmp_path):
    artifacts = {offset: offset_model(offset) for offset in (11, 12, 13)}
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    if not from_memory:
        monkeypatch.delattr(os, "memfd_create")

    def libraries():
        return set(re.findall("tensmith-[0-9a-f]{32}", Path("/proc/self/maps").read_text()))

    Executable(offset_model())  # The pool stays.
    gc.collect()
    descriptors, before = set(Path("/proc/self/fd").iterdir()), libraries()
    models = {offset: Executable(artifact) for offset, artifact in artifacts.items()}
    twin = Executable(artifacts[11])
    assert [models[offset].run([X])[0][0, 0] for offset in models] == [11, 12, 13]
    assert len(libraries() - before) == 4
    assert set(Path("/proc/self/fd").iterdir()) <= descriptors
    assert list(tmp_path.iterdir()) == []
    del models
    assert len(libraries() - before) == 1
    assert twin.run([X])[0][0, 0] == 11
    del twin
    assert libraries() == before
