"""`tensmith profile`, in processes of its own."""

import json
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from profiles import read

from tensmith.runtime import host

COMMAND = (sys.executable, "-m", "tensmith", "profile")
SCRIPT = """
    import torch
    import tensmith
    from tensmith.profiler import scope

    def test_main():
        x = torch.zeros(100)
        with scope("test"):
            tensmith.compile(lambda x: x + 1)(x)

    if __name__ == "__main__":
        test_main()
"""


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(textwrap.dedent(text))


def run(*words):
    return subprocess.run(words, capture_output=True, text=True, timeout=200)


@pytest.mark.parametrize(
    "words",
    [
        (sys.executable, "-m", "tensmith.profiler", "-n", "out/p", "helper.py"),
        (*COMMAND, "-n", "out/p", "pytest", "-k", "test_main", "helper.py"),
    ],
    ids=["script", "pytest"],
)
@pytest.mark.long
def test_the_root_has_the_operator_and_the_scope(words):
    write("helper.py", SCRIPT)
    Path("out").mkdir()
    outcome = run(*words)
    assert (outcome.returncode, outcome.stderr) == (0, "")
    root = read("out/p")
    assert set(root.children) == {"aten.zeros.default", "test"}
    assert list(root["test"].children) == ["elementwise#0"]


@pytest.mark.parametrize(
    "ending",
    [
        "pass",
        "sys.exit(7)",
        "sys.exit('no good')",
        "1 / 0",
        "raise tensmith.TensmithError('x')",
        "if",
    ],
)
@pytest.mark.sample(3)
def test_a_script_runs_as_it_does_alone(ending):
    write("folder/beside.py", "")
    write(
        "folder/script.py",
        f"""
        import atexit, os, pickle, sys, beside, tensmith
        class Own: ...
        print(sys.argv, __name__, __file__, sys.path[0], pickle.loads(pickle.dumps(Own)))
        print("torch" in sys.modules, file=sys.stderr)
        atexit.register(tensmith.profiler.scope("at exit")(print), "bye")
        os.chdir("folder")
        {ending}
        """,
    )
    words = "folder/script.py", "-n", "other", "-h", "--", "a b"
    alone, profiled = run(sys.executable, *words), run(*COMMAND, *words)
    assert vars(profiled) | {"args": None} == vars(alone) | {"args": None}
    assert list(read("tensmith").children) == ["at exit"] * (ending != "if")


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, -2), (signal.SIGTERM, -15)])
def test_the_profile_is_written_when_the_script_is_interrupted(number, status):
    write(
        "script.py",
        f"""
        import os, signal, time, tensmith
        with tensmith.profiler.scope("waiting"):
            os.kill(os.getpid(), {int(number)})
            time.sleep(100)
        """,
    )
    assert run(*COMMAND, "script.py").returncode == status
    assert read("tensmith")["waiting"].total() > 0


def test_a_script_may_fork_and_keep_a_profile_of_its_own():
    write(
        "script.py",
        """
        import os, sys
        from tensmith import profiler
        profiler.start("own")
        with profiler.scope("first"):
            if not os.fork():
                sys.exit()
            os.wait()
        assert not os.path.exists("own.hatchet") and not os.path.exists("all.hatchet")
        profiler.finalize()
        with profiler.scope("second"):
            pass
        """,
    )
    assert run(*COMMAND, "-n", "all", "script.py").returncode == 0
    assert list(read("own").children) == ["first"]
    assert list(read("all").children) == ["first", "second"]


@pytest.mark.long
def test_failing_tests_keep_their_status():
    write("test_it.py", "def test_it():\n    assert False")
    outcome = run(*COMMAND, "pytest", "test_it.py")
    assert outcome.returncode == 1 and "1 failed" in outcome.stdout and read("tensmith").total()


def test_a_file_is_profiled_without_torch_or_a_compiler(saved, monkeypatch):
    write("torch.py", "raise SystemExit('torch was imported')")
    monkeypatch.setenv("CC", "/no/such/compiler")
    np.save("x.npy", np.ones((8, 32), np.float32))
    assert "50 calls on 2 threads" in run(*COMMAND, saved).stdout
    assert [x.metrics["count"] for x in read("tensmith")["net"].steps] == [50, 50]
    assert run(*COMMAND, "-d", "trace", saved, "x.npy", "-n", "t", "--calls", "2").returncode == 0
    events = json.loads(Path("t.chrome_trace").read_text())["traceEvents"]
    assert sum(x.get("cat") == "step" for x in events) == 4


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ((), "name what to profile"),
        (("missing.py",), "no script 'missing.py'"),
        (("-n", "no/p", "script.py"), "its folder does not exist"),
        (("-d", "graph", "script.py"), "invalid choice"),
        (("missing.tsm",), "cannot read 'missing.tsm'"),
    ],
)
def test_a_slip_is_reported_before_anything_runs(words, message):
    write("script.py", "print('ran')")
    outcome = run(*COMMAND, *words)
    assert outcome.returncode in (1, 2) and message in outcome.stderr and not outcome.stdout
    assert [path.name for path in Path().iterdir()] == ["script.py"]


@pytest.mark.skipif(
    (host.system(), host.architecture()) != ("linux", "x86_64"), reason="its code is for x86 Linux"
)
def test_a_file_of_an_earlier_format_is_profiled_and_traced(saved):
    """Its pool is the one that the process loads."""
    write(
        "script.py",
        """
        import sys, numpy, tensmith
        x = numpy.ones((8, 32), "float32")
        for name, path, inputs in zip(("old", "new"), sys.argv[1:], ([x[:, :16], x[:, :2]], [x])):
            with tensmith.profiler.scope(name):
                tensmith.load(path)(*map(numpy.array, inputs))
        """,
    )
    old = Path(__file__).parents[1] / "stored" / "tracker-1.tsm"
    for data in ("tree", "trace"):
        assert run(*COMMAND, "-d", data, "script.py", old, saved).returncode == 0
    root = read("tensmith")
    assert root["old"].total("flops") > 0 < root["new"].total("flops")
    events = json.loads(Path("tensmith.chrome_trace").read_text())["traceEvents"]
    kinds = [x["cat"] for x in events if x["ph"] == "X"]
    assert kinds[:2] == ["scope", "step"] and kinds.count("scope") == 2 and "tasks" in kinds


@pytest.mark.long
def test_the_commands_profile_is_session_0():
    Path("script.py").write_text(
        "from tensmith import profiler\n"
        "profiler.deactivate(0)\n"
        "with profiler.scope('unseen'): profiler.activate(0)\n"
        "with profiler.scope('seen'): assert profiler.start('own') == 1\n"
    )
    assert run(*COMMAND, "-k", "triton", "-b", "cupti", "-n", "p", "script.py").returncode == 0
    assert [name for name, x in read("p").children.items() if "entries" in x.metrics] == ["seen"]
