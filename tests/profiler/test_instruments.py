"""`tensmith profile --instrument`."""

import os
import re
import subprocess
import sys

import pytest

from tensmith.cli import main
from tensmith.profiler.hatchet import read_hatchet

KERNEL = """\
@tensmith.jit
def matmul_kernel(a, b, c, k, rows):
    i, j = tl.arange(0, 64), tl.arange(0, 32)
    sums = tl.zeros((64, 64), tl.float32)
    for done in range(0, k, 32):
        left = tl.load(a + i[:, None] * k + done + j[None, :])
        right = tl.load(b + (done + j[:, None]) * 64 + i[None, :])
        sums = tl.dot(left, right, sums)
    tl.store(c + i[:, None] * 64 + i[None, :], sums.to(tl.float16), i[:, None] < rows)

a, b = torch.ones(64, 96).half(), torch.ones(96, 64).half()
c = torch.zeros(64, 64).half()
for _ in range(2):
    matmul_kernel[1,](a, b, c, 96, 50)
print(c.double().sum().item())
"""
OURS = "import torch, tensmith\nimport tensmith.language as tl\n" + KERNEL
TRITONS = "import torch, triton as tensmith\nimport triton.language as tl\n" + KERNEL
MODEL = """\
def model(x, table, ids):
    y = table[ids]
    return torch.softmax(x + y, -1)

inputs = torch.randn(3, 40), torch.randn(1000, 40), torch.tensor([5, 0, 5])
fast = tensmith.compile(model, inputs)
fast(*inputs)
fast.save("model.tsm")
"""


def profile(folder, script, *options):
    (folder / "demo.py").write_text(script)
    command = [sys.executable, "-m", "tensmith", "profile", *options, "demo.py"]
    environment = os.environ | {"TRITON_CACHE_DIR": str(folder / "triton")}
    run = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (0, f"{50 * 64 * 96.0}\n"), run.stderr
    rows = run.stderr.splitlines()
    for number, row in enumerate(rows):
        assert re.fullmatch(rf"{number} \S+ demo.py:\d+:\d+ (GLOBAL|SHARED) (LOAD|STORE)", row)
    return [row.split(" ", 1)[1].replace("demo.py:", "") for row in rows]


@pytest.mark.long
def test_the_cpus_listing_comes_from_the_lowered_code(tmp_path):
    rows = profile(tmp_path, OURS + MODEL, "--instrument=print-mem-spaces")
    assert len(set(rows)) == len(rows)
    assert [row for row in rows if "GLOBAL" in row] == [
        "matmul_kernel 8:16 GLOBAL LOAD",
        "matmul_kernel 9:17 GLOBAL LOAD",
        "matmul_kernel 11:5 GLOBAL STORE",
        "reduce#0 19:9 GLOBAL LOAD",
        "reduce#0 20:12 GLOBAL STORE",
        "reduce#0 20:26 GLOBAL LOAD",
    ]
    assert {"matmul_kernel 10:16 SHARED LOAD", "matmul_kernel 10:16 SHARED STORE"} < set(rows)
    assert profile(tmp_path, OURS + MODEL, "--instrument", "print-mem-spaces") == rows  # cached


@pytest.mark.long
def test_a_gpus_listing_of_our_kernels_tritons_and_a_models(tmp_path):
    options = "--instrument=print-mem-spaces", "--target"
    rows = profile(tmp_path, OURS + MODEL, *options, "hip:gfx942")
    kernels = sorted(row.split(" ", 1)[1] for row in rows if row.startswith("matmul_kernel"))
    assert kernels == [
        "11:5 GLOBAL STORE",
        *("8:16 GLOBAL LOAD", "8:16 SHARED LOAD", "8:16 SHARED STORE"),
        *("9:17 GLOBAL LOAD", "9:17 SHARED LOAD", "9:17 SHARED STORE"),
    ]
    assert [row.split(" ", 1)[1] for row in rows[7:]] == [
        "20:26 GLOBAL LOAD",
        "19:9 GLOBAL LOAD",
        "20:12 GLOBAL STORE",
    ]
    assert profile(tmp_path, TRITONS, *options, "hip:gfx942") == rows[:7]
    # There, tensor cores read the operands from shared memory themselves.
    assert "matmul_kernel 10:16 SHARED LOAD" in profile(tmp_path, TRITONS, *options, "cuda:90")


@pytest.mark.long
def test_bytes_are_counted_as_they_move(tmp_path, capsys):
    assert profile(tmp_path, OURS + MODEL, "--instrument=count-mem") == []
    root = read_hatchet(tmp_path / "tensmith.hatchet").root
    moved = {x.name.removeprefix("demo.py:"): x.number("moved_bytes") for x in root.walk()}
    assert moved["8:16 GLOBAL LOAD"] == moved["9:17 GLOBAL LOAD"] == 2 * 64 * 96 * 2
    assert moved["11:5 GLOBAL STORE"] == 2 * 50 * 64 * 2  # The mask leaves out 14 rows.
    assert moved["20:12 GLOBAL STORE"] == 3 * 40 * 4
    assert main(["view", str(tmp_path / "tensmith.hatchet")]) == 0
    assert re.search(r"12,800 +demo.py:11:5 GLOBAL STORE +matmul_kernel", capsys.readouterr().out)
    counted = (tmp_path / "model.tsm").read_bytes()
    profile(tmp_path, OURS + MODEL)
    assert (tmp_path / "model.tsm").read_bytes() == counted  # What is saved counts nothing.


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--target", "cuda:90"], "is for --instrument=print-mem-spaces"),
        (["--instrument=print-mem-spaces", "--target", "sm90"], "as in cuda:90"),
        (["--instrument=count-mem", "-d", "trace"], "not to a trace"),
        (["--instrument=count-mem", "model.tsm"], "give it a script"),
    ],
)
def test_what_does_not_go_together(words, message, capsys):
    assert main(["profile", *words, __file__]) == 1
    assert message in capsys.readouterr().err
