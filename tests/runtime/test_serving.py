"""What a server asks of a loaded model: threads, forks, locked-down machines and long lives."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from runtime.handmade import counter_model, lookup_model, offset_model, run_python

import tensmith

OPEN = np.int64(0)  # the gate of `counter_model`

# The start of each script below.
TOOLS = """
        import gc, os, pickle, signal, sys, threading, time
        from pathlib import Path
        import numpy as np
        import tensmith

        OPEN, X = np.int64(0), np.zeros((2, 3), np.float32)

        def listed(name):
            return set(os.listdir(f"/proc/self/{name}"))

        def kilobytes(text, label):
            return int(text.partition(f"\\n{label}:")[2].split()[0])

        def resident():
            return kilobytes(Path("/proc/self/smaps_rollup").read_text(), "Rss")

        def spread(model, n=1000):
            ones = np.ones(2 * n, np.float32)
            return model(np.zeros(n, np.int64), ones[:n], ones, np.float32(1))[0]
"""


@pytest.fixture(scope="module")
def perceptron(tmp_path_factory):
    """Small, and yet worth two threads."""
    torch.manual_seed(0)
    layers = torch.nn.Linear(128, 128), torch.nn.ReLU(), torch.nn.Linear(128, 16)
    path = tmp_path_factory.mktemp("perceptron") / "m.tsm"
    tensmith.compile(torch.nn.Sequential(*layers), (torch.ones(24, 128),), threads=2).save(path)
    return path


def test_calls_on_a_model_with_state_take_turns(saved):
    model = tensmith.load(saved(counter_model()), threads=2)
    with ThreadPoolExecutor(8) as callers:
        counts = sorted(map(int, callers.map(model, [OPEN] * 4000)))
    assert counts == list(range(101, 4101))


@pytest.mark.long
def test_100_000_calls_from_eight_threads(perceptron):
    script = """
        model, alone = tensmith.load(sys.argv[1], threads=2), listed("task")
        inputs = np.random.default_rng(0).standard_normal((8, 24, 128), np.float32)
        serial = tensmith.load(sys.argv[1], threads=1)
        expected = [serial(x).tobytes() for x in inputs]
        model(inputs[0])
        assert len(listed("task") - alone) == 1 and len(set(expected)) == 8

        right, memory = [0] * 8, []
        tenth = threading.Barrier(8, lambda: memory.append(resident()))

        def call(number):
            for _ in range(10):
                for _ in range(1250):
                    right[number] += model(inputs[number]).tobytes() == expected[number]
                tenth.wait()

        callers = [threading.Thread(target=call, args=(number,)) for number in range(8)]
        [caller.start() for caller in callers], [caller.join() for caller in callers]
        print(sum(right), memory[-1] - memory[0])
    """
    right, growth = map(int, run_python(TOOLS + script, perceptron).split())
    assert right == 100_000
    assert growth < 512  # KiB, which is 6 bytes a call


def test_models_share_one_pool_that_is_sized_at_run_time(saved):
    script = """
        alone = listed("task")
        for threads in (1, None, None, 2, 5):
            assert (spread(tensmith.load(sys.argv[1], threads=threads)) == 1.5).all()
            tensmith.load(sys.argv[2], threads=threads)(OPEN)
            print(len(listed("task") - alone))
    """
    paths = saved(lookup_model(), threads=7), saved(counter_model(), "counter.tsm")
    workers = run_python(TOOLS + script, *paths, TENSMITH_THREADS="3")
    assert workers.split() == ["0", "2", "2", "2", "4"]


def test_idle_workers_are_never_scheduled(saved):
    script = """
        alone = listed("task")
        model = tensmith.load(sys.argv[1], threads=3)
        spread(model)
        workers = [Path("/proc/self/task", task, "status") for task in listed("task") - alone]

        def look():  # A status counts its thread's context switches.
            lines = "".join(worker.read_text() for worker in workers).splitlines()
            return [line for line in lines if "ctxt_switches" in line or "State" in line]

        before = None
        while look() != before or "".join(before).count("sleeping") < 2:
            before = look()
            time.sleep(0.05)
        time.sleep(1.1)
        print(look() == before)
    """
    assert run_python(TOOLS + script, saved(lookup_model())) == "True"


def test_fork_while_another_thread_is_in_a_call(saved):
    script = """
        model, gate = tensmith.load(sys.argv[1], threads=2), np.array(1)
        assert model(OPEN) == 101
        caller = threading.Thread(target=model, args=(gate,))
        caller.start()
        while gate != 2:
            time.sleep(0.001)
        if os.fork() == 0:
            signal.alarm(20)
            print(model(OPEN), model(OPEN), len(listed("task")), end=" ")
            model.reset_state()
            print(model(OPEN), flush=True)
            os._exit(0)
        status = os.wait()[1]
        gate[()] = 0
        caller.join()
        print(status, model(OPEN))
    """
    child, parent = run_python(TOOLS + script, saved(counter_model())).splitlines()
    assert child == "102 103 2 101"  # The unfinished call has no effect there.
    assert parent == "0 103"


def test_forks_amid_calls_and_loads(perceptron):
    script = """
        model, x = tensmith.load(sys.argv[1], threads=2), np.ones((24, 128), np.float32)
        expected, done = model(x), threading.Event()
        sys.setswitchinterval(1e-4)

        def repeat(action):
            while not done.is_set():
                action()

        def load_and_call():
            return tensmith.load(sys.argv[1], threads=2)(x)

        for action in (lambda: model(x), load_and_call):
            threading.Thread(target=repeat, args=(action,)).start()
        for _ in range(40):
            if os.fork() == 0:
                signal.alarm(20)
                os._exit(int((model(x) != expected).any() or (load_and_call() != expected).any()))
            print(os.wait()[1])
        done.set()
    """
    assert run_python(TOOLS + script, perceptron).split() == ["0"] * 40


def test_forked_workers_share_the_weights(saved):
    script = """
        model = tensmith.load(sys.argv[1])
        if os.fork() == 0:
            (weight,) = model._traces["forward"].first._code.weights
            assert model(OPEN) == 101 and weight.data.min() == 1
            mapping = Path("/proc/self/smaps").read_text().partition(sys.argv[1])[2]
            for kind in ("Shared", "Private"):
                print(sum(kilobytes(mapping, f"{kind}_{x}") for x in ("Clean", "Dirty")))
        else:
            assert os.wait()[1] == 0
    """
    shared, private = map(int, run_python(TOOLS + script, saved(counter_model(8 << 20))).split())
    assert shared >= 8 << 10 and private == 0


def test_read_only_file_system_no_home_and_a_noexec_temporary_folder(saved, tmp_path):
    script = """
        model, temporary, home = map(Path, sys.argv[1:])
        assert "HOME" not in os.environ and os.statvfs(temporary).f_flag & os.ST_NOEXEC
        for folder in (model.parent, home, Path("/"), Path("/dev/shm"), Path(tensmith.__file__)):
            assert os.statvfs(folder).f_flag & os.ST_RDONLY, folder
        print(spread(tensmith.load(model, threads=2))[0], *os.listdir(temporary))

        del os.memfd_create  # A sandbox may refuse it. The other way then fails, and says why.
        try:
            tensmith.load(model)
        except tensmith.TensmithError as error:
            print(error)
    """
    lock_down = """
        while read -r _ folder _; do mount -o remount,bind,ro "$folder"; done < /proc/mounts
        mount -n -t tmpfs -o noexec none "$1" && export TMPDIR="$1" && shift && exec "$@"
    """
    (temporary := tmp_path / "temporary").mkdir()
    launcher = ["env", "-u", "HOME", "unshare", "-rm", "sh", "-c", lock_down, "sh", temporary]
    if not shutil.which("unshare") or subprocess.run([*launcher, "true"]).returncode:
        pytest.skip("needs `unshare` and user namespaces")
    arguments = saved(lookup_model()), temporary, os.environ.get("HOME", "/")
    result, error = run_python(TOOLS + script, *arguments, launcher=launcher).splitlines()
    assert result == "1.5"
    assert error.startswith("cannot load the model's native code from the temporary folder: ")


def test_saving_over_a_loaded_file(saved):
    x = np.zeros((2, 3), np.float32)
    old = tensmith.load(saved(counter_model(1 << 20)))
    for offset in (1, 2, 1):
        assert tensmith.load(saved(offset_model(offset)))(x)[0, 0] == offset
    assert old(OPEN) == 101
    old.reset_state()  # That reads the file too.
    assert old(OPEN) == 101


def test_loading_and_dropping_leaks_nothing_even_without_the_collector(saved):
    script = """
        def cycle():
            assert tensmith.load(sys.argv[1])(OPEN) == 101
            assert pickle.loads(pickle.dumps(tensmith.load(sys.argv[1])))(OPEN) == 101
            assert [tensmith.load(path)(X)[0, 0] for path in sys.argv[2:4]] == [1, 2]
            assert spread(tensmith.load(sys.argv[4]))[0] == 1.5
            try:
                tensmith.load(sys.argv[4], threads=0)
            except tensmith.TensmithError:
                pass

        def held(cycles):
            for _ in range(cycles):
                cycle()
            maps = Path("/proc/self/maps").read_text().splitlines()
            return listed("fd"), listed("task"), [x for x in maps if "/" in x]

        gc.disable()
        cycle()
        gc.collect()
        [tuple(range(n)) for n in range(20) for _ in range(2000)]  # Python keeps so many for reuse.
        before, memory = held(120), []  # until its other free lists are full again
        for _ in range(6):
            assert held(40) == before
            memory.append(resident())
        # A leak shows in every round, and the growth of one of Python's own tables in only one.
        print(sorted(np.diff(memory))[2], gc.collect())
    """
    models = counter_model(1 << 20), offset_model(1), offset_model(2), lookup_model()
    paths = [saved(model, f"{number}.tsm") for number, model in enumerate(models)]
    growth, garbage = map(int, run_python(TOOLS + script, *paths, TENSMITH_THREADS="2").split())
    assert growth < 16  # KiB, for 280 models
    assert garbage == 0


def test_loading_imports_nothing_slow(perceptron):
    script = """
        import sys, numpy
        before = set(sys.modules)
        import tensmith
        tensmith.load(sys.argv[1])(numpy.ones((24, 128), "float32"))
        print(*(name.partition(".")[0] for name in sys.modules.keys() - before))
    """
    slow = {"hashlib", "ml_dtypes", "rich", "tempfile", "torch", "zipfile"}
    imported = set(run_python(script, perceptron, PATH="").split())
    assert "tensmith" in imported and not imported & slow


def test_narrow_floats_are_imported_when_a_model_has_them(tmp_path):
    script = """
        assert "ml_dtypes" not in sys.modules
        y = tensmith.load(sys.argv[1])(X)
        print(y.dtype, y[0, 0])
    """
    tensmith.compile(lambda x: (x + 3).bfloat16(), (torch.ones(2, 3),)).save(tmp_path / "m.tsm")
    assert run_python(TOOLS + script, tmp_path / "m.tsm") == "bfloat16 3"
