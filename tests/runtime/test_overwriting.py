"""A file that is written to in place, as `cp` does, while a model has it mapped."""

import copy
import os
import pickle
import shutil
import signal
import subprocess
import time

import numpy as np
import pytest
from runtime.handmade import counter_model, make_artifact, python_command, run_python, with_weights

import tensmith
from tensmith import TensmithError
from tensmith.runtime.manifest import TensorSpec
from tensmith.runtime.mapping import WatchedFile
from tensmith.runtime.tsm import read_artifact

OPEN = np.int64(0)  # the gate of `counter_model`
SIZE = 1 << 16
USES = [lambda model: model(OPEN), lambda model: model.reset_state(), pickle.dumps, copy.deepcopy]


def with_twos(artifact, size):
    return with_weights(artifact, b"\2" * size)


@pytest.mark.parametrize("size", [SIZE, 8, 2 * SIZE])
def test_every_use_after_cp_is_refused(saved, size):
    path, new = saved(counter_model(SIZE)), saved(with_twos(counter_model(), size), "new")
    models, before = [tensmith.load(path) for _ in USES], path.stat()
    assert models[0](OPEN) == 101
    shutil.copyfile(new, path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # as `cp -p` may
    for use, model in 2 * list(zip(USES, models, strict=True)):
        with pytest.raises(TensmithError, match=r"m\.tsm' was overwritten.*load it again.*mv"):
            use(model)
    assert tensmith.load(path)(OPEN) == 102


def test_one_changed_byte_is_noticed(saved):
    model = tensmith.load(path := saved(counter_model(SIZE)))
    before = path.stat().st_ctime_ns
    while path.stat().st_ctime_ns == before:  # Some systems keep time in ticks.
        with path.open("r+b") as file:
            file.seek(-SIZE // 2, os.SEEK_END)
            file.write(b"\2")
    with pytest.raises(TensmithError, match="overwritten"):
        model(OPEN)


def test_a_write_during_the_briefest_read_is_noticed(saved):
    """As by `rsync --inplace`, which reaches the end of the file last."""
    file = read_artifact(path := saved(counter_model(SIZE))).file
    time.sleep(0.02)  # past a tick of the file system's clock
    with path.open("r+b") as writer, pytest.raises(TensmithError, match="overwritten"):
        file.reading(lambda at: os.pwrite(writer.fileno(), b"\2", at), len(file) - SIZE // 2)


def test_calls_in_quick_succession_make_one_system_call_each(saved, monkeypatch):
    model, calls, fstat = tensmith.load(saved(counter_model(SIZE))), [], os.fstat
    monkeypatch.setattr(os, "fstat", lambda descriptor: calls.append(1) or fstat(descriptor))
    for _ in range(1000):
        model(OPEN)
    assert 1000 <= len(calls) < 1200


def test_cp_is_noticed_within_one_tick_of_the_clock(saved, monkeypatch):
    monkeypatch.setattr(WatchedFile, "_status", lambda self: (len(self), 1))
    model = tensmith.load(path := saved(counter_model(SIZE)))
    shutil.copyfile(saved(with_twos(counter_model(), SIZE), "new"), path)
    with pytest.raises(TensmithError, match="overwritten"):
        model(OPEN)


def test_what_keeps_the_bytes_is_harmless(saved):
    model = tensmith.load(path := saved(counter_model(SIZE)))
    link, twin = path.with_name("link"), saved(counter_model(SIZE), "twin")
    changes = [
        lambda: path.chmod(0o600),
        path.touch,
        lambda: shutil.copyfile(twin, path),
        lambda: link.hardlink_to(path),
        lambda: saved(with_twos(counter_model(), 8)),
        lambda: shutil.copyfile(twin, path),  # which is now another file
        link.unlink,
    ]
    for count, change in enumerate(changes, 101):
        change()
        assert model(OPEN) == count
    assert pickle.loads(pickle.dumps(model))(OPEN) == 101 + len(changes)


def gated_sum():
    """Sets its gate to 2, and once that has changed, adds up its weights on two threads."""
    text = f"""
    static void add(tsm_context *context, void *const *buffers, tsm_int task, tsm_int thread,
                    tsm_int follows) {{
      volatile tsm_int *gate = buffers[0];
      if (!task && *gate == 1) *gate = 2;
      while (*gate) {{}}
      tsm_int *sum = (tsm_int *)buffers[1] + task;
      *sum = 0;
      for (int n = 0; n < {SIZE}; n++) *sum += context->weights[0][n];
    }}
    tsm_int tensmith_run(tsm_context *context) {{
      context->parallel_for(context, add, context->tensors, 2);
      return 0;
    }}
    tsm_int tensmith_measure(const tsm_int *sizes, tsm_int *out) {{
      return out[2] = 2, out[0] = out[1] = 0;
    }}"""
    gate, sums = TensorSpec("gate", "int64", ()), TensorSpec("sums", "int64", (2,))
    return make_artifact(text, (gate,), (sums,), b"\1" * SIZE)


def test_a_change_during_a_call(saved):
    script = """
        import os, shutil, sys, threading, time, numpy as np, tensmith
        original, path, *others = sys.argv[1:]

        def patch():
            with open(path, "r+b") as file:
                file.seek(-1000, os.SEEK_END)
                file.write(b"?")

        def meanwhile(change):
            while gate != 2:
                time.sleep(0.001)
            time.sleep(0.02)  # past a tick of the file system's clock
            change()
            gate[()] = 0

        copies = [lambda other=other: shutil.copyfile(other, path) for other in others]
        for change in (*copies, lambda: os.truncate(path, 0), patch, lambda: os.chmod(path, 0o600)):
            shutil.copyfile(original, path)
            model, gate = tensmith.load(path, threads=2), np.array(1)
            threading.Thread(target=meanwhile, args=(change,)).start()
            try:
                print(model(gate)[1])
            except tensmith.TensmithError as error:
                print("refused" * ("overwritten" in str(error)))
    """
    original = saved(artifact := gated_sum())
    others = [saved(with_twos(artifact, n), str(n)) for n in (SIZE, 8, 2 * SIZE)]
    output = run_python(script, original, original.with_name("loaded"), *others)
    assert output.split() == [*["refused"] * 5, str(SIZE)]


def test_a_bus_error_that_is_not_ours_still_ends_the_process(saved):
    script = """
        import faulthandler, mmap, os, sys, tensmith
        faulthandler.enable()
        model = tensmith.load(sys.argv[1])
        with open(sys.argv[1], "rb") as file:
            foreign = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        os.truncate(sys.argv[1], 0)
        foreign[0]
    """
    command = python_command(script, saved(counter_model()))
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == -signal.SIGBUS and "Bus error" in done.stderr
