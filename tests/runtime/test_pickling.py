import copy
import dataclasses
import os
import pickle
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from runtime.handmade import counter_model, offset_model, run_python, variants, with_fields

import tensmith
from tensmith.runtime import host

OPEN, X = np.int64(0), np.zeros((2, 3), np.float32)
EXAMPLE = Path(__file__).parents[2] / "examples" / "dask_inference.py"


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_pickle_has_the_present_and_the_first_state_and_needs_no_file(saved, protocol):
    model = tensmith.load(path := saved(counter_model()))
    assert model(OPEN) == 101
    saved(offset_model())
    path.unlink()
    again = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(model, protocol)), protocol))
    assert [again(OPEN), again(OPEN), model(OPEN)] == [102, 103, 102]
    again.reset_state()
    assert again(OPEN) == 101


def test_the_file_can_travel_out_of_band(saved):
    buffers = []
    pickled = pickle.dumps(
        tensmith.load(saved(counter_model(1 << 20))), 5, buffer_callback=buffers.append
    )
    assert len(pickled) < 200
    received = bytearray(b"?" + bytes(*buffers))
    model = pickle.loads(pickled, buffers=[memoryview(received)[1:]])
    received[:] = bytes(len(received))  # The receiver may use its buffer again.
    assert model(OPEN) == 101


def test_a_copy_shares_the_state_and_a_deep_copy_does_not(saved):
    model = tensmith.load(saved(counter_model()))
    shallow, deep = copy.copy(model), copy.deepcopy(model)
    assert [model(OPEN), shallow(OPEN), deep(OPEN)] == [101, 102, 101]


@pytest.mark.parametrize(("asked", "expected"), [(None, 5), (np.int8(2), 2)])
def test_each_worker_picks_its_threads_unless_they_were_asked_for(
    saved, monkeypatch, asked, expected
):
    monkeypatch.setenv("TENSMITH_THREADS", "3")
    pickled = pickle.dumps(tensmith.load(saved(offset_model()), threads=asked))
    monkeypatch.setenv("TENSMITH_THREADS", "5")
    assert pickle.loads(pickled)._traces["forward"].first.threads == expected


def test_each_worker_picks_its_variant(saved, monkeypatch):
    future = dataclasses.replace(
        variants(offset_model(2))[0], isa="future", features=("warp_drive",)
    )
    here = tensmith.load(
        saved(with_fields(offset_model(), variants=(future, *variants(offset_model()))))
    )
    monkeypatch.setattr(host, "features", lambda: frozenset({"warp_drive"}))
    there = pickle.loads(pickle.dumps(here))
    assert [here(X)[0, 0], there(X)[0, 0]] == [1, 2]


def spelled_pickle(file, state):
    """What every release has written, spelled without the help of this one."""
    arguments = pickle.dumps((file, (state,), None), 2)
    return b"ctensmith.runtime.model\nunpickle\n" + arguments.removesuffix(b".") + b"R."


def test_stored_pickles_keep_opening(saved):
    pickled = spelled_pickle(saved(counter_model()).read_bytes(), np.int64(7).tobytes())
    script = (
        "import pickle, sys, numpy; print(pickle.load(open(sys.argv[1], 'rb'))(numpy.int64(0)))"
    )
    (path := saved(offset_model()).with_suffix(".pickle")).write_bytes(pickled)
    assert run_python(script, path) == "8"


def test_a_damaged_pickle(saved):
    file = saved(counter_model()).read_bytes()
    with pytest.raises(tensmith.TensmithError, match="the pickled model is damaged"):
        pickle.loads(spelled_pickle(file[:-1], bytes(8)))
    with pytest.raises(tensmith.TensmithError, match="state does not have the sizes"):
        pickle.loads(spelled_pickle(file, bytes(7)))


@pytest.mark.long
def test_the_dask_example_on_two_workers_without_torch(saved, tmp_path):
    # Each Python of the cluster runs this as it starts.
    rules = """
        import os, sys
        sys.modules["torch"] = None
        is_worker = "--multiprocessing-fork" in sys.argv

        def watch(event, arguments):
            if event in ("socket.bind", "socket.connect") and arguments[1][0] != "127.0.0.1":
                if arguments[1] != ("::1", 0):  # urllib3's test for IPv6
                    raise PermissionError(f"{arguments[1]} is not loopback")
            if event == "open" and is_worker and str(arguments[0]).endswith(".tsm"):
                raise PermissionError("workers have no shared file system")
            if event == "pickle.find_class" and is_worker and arguments[1] == "unpickle":
                open(f"worker-{os.getpid()}", "w").close()

        sys.addaudithook(watch)
    """
    (tmp_path / "sitecustomize.py").write_text(textwrap.dedent(rules))
    batches = np.random.default_rng(0).standard_normal((20, 2, 3), np.float32)
    np.save(tmp_path / "batches.npy", batches)
    done = subprocess.run(
        [sys.executable, EXAMPLE, saved(offset_model()), "batches.npy", "results.npy"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path), "TMPDIR": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    np.testing.assert_array_equal(np.load(tmp_path / "results.npy"), batches + 1, strict=True)
    assert len(list(tmp_path.glob("worker-*"))) == 2
