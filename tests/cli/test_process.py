"""The command as a whole: its imports, its signals and its pipes."""

import os
import re
import signal
import subprocess
import sys
from importlib.metadata import version

import numpy as np
import pytest

from tensmith.runtime.threads import default_threads
from tensmith.targets.cpu.isa import ISAS

TENSMITH = [sys.executable, "-m", "tensmith"]


def test_only_compiling_imports_torch(cli, pair):
    np.save("x.npy", np.ones((2, 4), np.float32))
    script = """if True:
        import sys
        from tensmith.cli import main
        path = sys.argv[1]
        run = ["run", path, "x.npy", "x.npy", "-o", "y.npz"]
        for words in (run, ["inspect", path], ["bench", path], ["targets"]):
            assert main(words) == 0
        assert "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script, pair[1]], check=True)


@pytest.mark.parametrize(
    ("package", "model", "extra"),
    [("torch", "example:mobilenetv2", "torch"), ("transformers", "hf:some/model", "hf")],
)
def test_a_missing_package_names_its_extra(cli, monkeypatch, package, model, extra):
    monkeypatch.setitem(sys.modules, package, None)
    assert f'pip install ".[{extra}]"' in cli.fails("compile", model)


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*TENSMITH, "targets"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (128 + signal.SIGPIPE, b"")


def test_ctrl_c_is_quiet(cli, write):
    write("net.py", "\ndef build(): raise KeyboardInterrupt")
    outcome = cli("compile", "net.py:build")
    assert (outcome.status, outcome.err) == (128 + signal.SIGINT, "Loading the model\n")


def test_no_command_is_a_mistake(cli):
    assert "tensmith --help" in cli.fails()


def test_targets_follows_the_environment(cli, monkeypatch):
    monkeypatch.setenv("TENSMITH_ISA", "generic")
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.delenv("TENSMITH_THREADS", raising=False)
    text = cli.succeeds("targets")
    assert all(re.search(f"(?m)^{isa.name} ", text) for isa in ISAS)
    assert re.findall(r"(?m)^(\w+) .* yes +chosen$", text) == ["generic"]
    assert "no program 'no-such-compiler'" in text
    assert f"Default threads: {default_threads()}" in text


def test_the_version_is_that_of_the_package():
    command = [sys.executable, "-m", "tensmith", "--version"]
    assert subprocess.check_output(command, text=True) == f"tensmith {version('tensmith')}\n"
