"""A file of each format, as the release that introduced it wrote it. Never write these again."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from runtime.handmade import lookup_model, run_python

import tensmith
from tensmith.cli import main
from tensmith.runtime import host
from tensmith.runtime.tsm import FORMAT_VERSION, read_artifact, write_artifact

STORED = Path(__file__).with_name("stored")
only_x86 = pytest.mark.skipif(
    (host.system(), host.architecture()) != ("linux", "x86_64"), reason="its code is for x86 Linux"
)


def counted(x, calls):
    """What format-2.tsm holds, with `calls` as its state."""
    return F.linear(x, torch.arange(-32.0, 32).reshape(4, 16) % 7 - 3).relu() + calls


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_each_format_opens_on_any_machine(version, capsys):
    artifact = read_artifact(path := STORED / f"format-{version}.tsm")
    assert f'{{"format":{version},'.encode() in path.read_bytes()
    code = artifact.entries["forward"].variants[-1]
    assert code.weights[0].data.any() and code.library.startswith(b"\x7fELF")
    assert main(["inspect", str(path)]) == 0 and "matmul" in capsys.readouterr().out


@only_x86
def test_format_1_runs():
    result = tensmith.load(STORED / "format-1.tsm")(np.ones((8, 32), np.float32))
    np.testing.assert_allclose(result[7, :3], [-0.21552145, -0.15207438, 0.09137474], rtol=1e-6)


@only_x86
@pytest.mark.parametrize("order", [1, -1])
def test_old_and_new_files_share_whichever_pool_is_first(order, tmp_path):
    script = """
        import sys, numpy as np, tensmith
        for path in sys.argv[1:]:
            model = tensmith.load(path, threads=2)
            if "format-1" in path:
                print("old", f"{model(np.ones((8, 32), 'float32'))[7, 0]:.5f}")
            else:
                ones = np.ones(2000, "float32")
                print("new", model(np.ones(1000, "int64"), ones[:1000], ones, ones[0])[0].sum())
    """
    write_artifact(lookup_model(), tmp_path / "new.tsm")
    output = run_python(script, *[STORED / "format-1.tsm", tmp_path / "new.tsm"][::order])
    assert output.splitlines()[::order] == ["old -0.21552", "new 5000.0"]


@pytest.mark.skipif(host.system() != "linux", reason="its code is for Linux")
def test_format_2_runs():
    model, x = tensmith.load(STORED / "format-2.tsm"), torch.arange(48.0).reshape(3, 16) % 5
    for calls, rows in ((11, 3), (12, 1)):
        assert np.array_equal(model(x[:rows].numpy()), counted(x[:rows], calls))


@only_x86
def test_format_3_runs():
    """`forward` appends its first row, and three fit. `above` gives the elements over a limit."""
    model, x = tensmith.load(STORED / "format-3.tsm"), torch.arange(48.0).reshape(3, 16) % 5
    rows = counted(x, 0)
    for n in range(3):
        assert np.array_equal(model(x[[n, 0]].numpy()), rows[: n + 1].sum(0))
    with pytest.raises(tensmith.TensmithError, match="out of range"):
        model(x[:2].numpy())
    assert model.state["position"] == 32 and np.array_equal(model.state["rows"][29:], rows)
    for limit, count in ((0, 5), (8, 2), (99, 0)):
        found = model.entries["above"](np.float32(limit))
        assert np.array_equal(found, rows[rows > limit]) and len(found) == count
    with pytest.raises(tensmith.TensmithError, match="contiguous copy of 'x'"):
        model(np.asfortranarray(x[:2].numpy()))
