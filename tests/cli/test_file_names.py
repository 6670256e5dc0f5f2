"""Suffixes in capitals, and files that are not what their names say."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from cli.tiny import LFS_POINTER


def test_suffixes_may_be_in_capitals(cli, write):
    model, x = torch.nn.Linear(4, 3).requires_grad_(False), torch.randn(2, 4)
    with Path("M.PT2").open("wb") as file:
        torch.export.save(torch.export.export(model, (x,)), file)
    with Path("X.NPY").open("wb") as file:
        np.save(file, x)
    cli.succeeds("compile", "M.PT2", "-o", "M.TSM")
    cli.succeeds("run", "M.TSM", "X.NPY", "-o", "Y.NPY")
    np.testing.assert_allclose(np.load("Y.NPY"), model(x), atol=1e-6)
    assert "a call" in cli.succeeds("bench", "M.TSM")
    assert "is a compiled model" in cli.fails("compile", "M.TSM")
    shutil.copy("M.TSM", "model.bin")
    for name in ("M.TSM", "model.bin"):
        assert "of 1 call" in cli.succeeds("profile", name, "--calls", "1")
    write("NET.PY", "\ndef build(): raise ValueError('it ran')")
    assert "it ran" in cli.fails("compile", "NET.PY:build")


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("m.pt2", "compile m.pt2"),
        ("m.py", "compile m.py:build"),
        ("m.safetensors", "compile m.safetensors"),
        ("m.py", "profile m.py"),
        ("x.npy", "run PAIR x.npy -o y.npz"),
    ],
)
def test_a_git_lfs_pointer_is_named(cli, pair, name, command):
    Path(name).write_text(LFS_POINTER)
    message = cli.fails(*(pair[1] if word == "PAIR" else word for word in command.split()))
    assert f"'{name}' is a Git LFS pointer" in message and "git lfs pull" in message


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "model",
    [
        "torch.jit.script(layer)",
        "torch.jit.trace(layer, x)",
        "torch.jit.trace(layer, x).forward",
        "torch.nn.Sequential(torch.jit.trace(layer, x))",
    ],
)
def test_torchscript_is_named(cli, write, model):
    write(
        "net.py",
        f"\nlayer, x = torch.nn.Linear(4, 3), torch.ones(1, 4)\nbuild = lambda: ({model}, x)",
    )
    assert "TorchScript, which torch.export cannot trace" in cli.fails("compile", "net.py:build")
