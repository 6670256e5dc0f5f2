"""`run`, `bench` and `inspect` on a saved model."""

import dataclasses
import io
import json
import os
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from runtime.handmade import variants, with_fields

import tensmith
from tensmith.cli import arrays
from tensmith.cli.inputs import synthetic_inputs
from tensmith.runtime.tsm import read_artifact, write_artifact

LEFT, RIGHT = np.random.default_rng(0).standard_normal((2, 2, 4), np.float32)


@pytest.fixture(autouse=True)
def inputs(cli):
    np.save("left.npy", LEFT)
    np.save("right.npy", RIGHT)
    np.save("a=b.npy", np.asfortranarray(RIGHT).astype(">f4"))
    np.savez_compressed("named.npz", right=RIGHT, left=LEFT)
    np.savez("unnamed.npz", LEFT, RIGHT)


@pytest.mark.parametrize(
    "words",
    [
        ["left.npy", "right.npy"],
        ["right=right.npy", "left=left.npy"],
        ["right.npy", "left=left.npy"],
        ["left.npy", "a=b.npy"],
        ["named.npz"],
        ["unnamed.npz"],
    ],
)
def test_run_agrees_with_eager(cli, pair, words):
    model, path = pair
    cli.succeeds("run", path, *words, "-o", "out.npz")
    expected = model(torch.from_numpy(LEFT), torch.from_numpy(RIGHT))
    with np.load("out.npz") as written:
        assert list(written) == list(expected)
        for name, tensor in expected.items():
            np.testing.assert_allclose(written[name], tensor, rtol=1e-5, atol=1e-6)


def test_one_output_may_go_to_an_npy_file(cli):
    tensmith.compile(torch.nn.ReLU(), (torch.ones(2, 4),)).save("relu.tsm")
    cli.succeeds("run", "relu.tsm", "left.npy", "-o", "out.npy")
    np.testing.assert_array_equal(np.load("out.npy"), LEFT.clip(0))


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["left.npy"], "nothing for right"),
        (["named.npz", "left.npy"], "but got 3"),
        (["named.npz", "left=left.npy"], "'left' is given twice"),
        (["up=left.npy"], "named 'up'"),
        (["left=named.npz"], "names its own arrays"),
        (["named.npz", "-o", "out.npy"], "write an .npz"),
        (["named.npz", "-o", "out.txt"], "must end in .npy or .npz"),
    ],
)
def test_run_names_a_mistake(cli, pair, words, expected):
    assert expected in cli.fails("run", "-o", "out.npz", pair[1], *words)


def saved(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def zipped(name, content):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(name), content)
    return file.getvalue()


AWKWARD = {
    "empty": (b"", "not an .npy or .npz"),
    "text": (b"1,2,3\n", "not an .npy or .npz"),
    "short": (saved(LEFT)[:-4], "damaged"),
    "header": (saved(LEFT).replace(b"shape", b"sh'(e"), "damaged"),
    "pickle": (saved(np.array([{}])), "Python objects"),
    "zipped pickle": (zipped("left.npy", saved(np.array([{}]))), "Python objects"),
    "short zip": (zipped("left.npy", saved(LEFT))[:-30], "damaged"),
    "other zip": (zipped("notes.txt", "hello"), "'notes.txt' is not an array"),
    "dtype": (saved(LEFT.astype(np.float64) + 1e-12), "expected dtype float32, got float64"),
    "shape": (saved(LEFT[0]), "expected shape (2, 4), got (4,)"),
}


@pytest.mark.parametrize("kind", AWKWARD)
def test_run_explains_an_awkward_file(cli, pair, kind):
    content, expected = AWKWARD[kind]
    Path("bad.npy").write_bytes(content)
    assert expected in cli.fails("run", pair[1], "bad.npy", "right.npy", "-o", "out.npz")


def test_run_does_not_wait_on_a_pipe_or_read_a_folder(cli, pair):
    os.mkfifo("pipe.npy")
    for name, expected in [("pipe.npy", "regular"), (".", "regular"), ("absent.npy", "No such")]:
        assert expected in cli.fails("run", pair[1], name, "-o", "out.npz")


def test_a_failed_write_keeps_the_old_output(cli, pair, monkeypatch):
    def disk_full(file, *args, **kwargs):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    Path("out.npz").write_text("old")
    monkeypatch.setattr(arrays, "write_array", disk_full)
    assert "No space left" in cli.fails("run", pair[1], "named.npz", "-o", "out.npz")
    assert Path("out.npz").read_text() == "old"


def test_bench_times_a_file(cli, pair):
    text = cli.succeeds("bench", pair[1], "--threads", 1)
    assert re.fullmatch(r"[\d.]+ .?s a call \(median\) on 1 thread\n", text)
    assert "carries its shapes" in cli.fails("bench", pair[1], "--input-shape", "2x4")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn])
def test_a_file_is_timed_on_small_floats_of_any_width(cli, dtype):
    tensmith.compile(lambda x: x.float(), (torch.ones(64).to(dtype),)).save("narrow.tsm")
    (made_up,), _ = synthetic_inputs(read_artifact("narrow.tsm").entries["forward"].signature)
    values = tensmith.load("narrow.tsm")(made_up) * 64
    assert 0 <= values.min() < 0.25 < 0.75 < values.max() <= 1


def test_the_parts_of_peak_memory_include_the_state(cli):
    class Total(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x):
            return self.total.add_(x) * 2

    tensmith.compile(Total(), (torch.ones(4),)).save("total.tsm")
    line = cli.succeeds("inspect", "total.tsm").splitlines()[-1]
    peak, *parts = map(int, re.findall(r"(\d+) B", line))
    assert "state 16 B, arena 64 B" in line  # The new value waits in the arena.
    assert peak == sum(parts)


def test_inspect_describes_a_file(cli, pair):
    path = pair[1]
    described = json.loads(cli.succeeds("inspect", path, "--json"))
    assert described["inputs"][1] == {"name": "right", "dtype": "float32", "shape": [2, 4]}
    assert [spec["shape"] for spec in described["outputs"]] == [[2, 3], [2, 4]]
    assert [step["name"] for step in described["steps"]] == [
        step.name for step in tensmith.load(path).plan
    ]
    sizes = described["bytes"]
    assert (sizes["file"], sizes["inputs"], sizes["outputs"]) == (path.stat().st_size, 64, 56)
    assert sizes["weights"] >= 15 * 4
    assert sizes["peak_memory"] == sizes["weights"] + sizes["arena"] + sizes["scratch"] + 120

    text = cli.succeeds("inspect", path)
    assert re.search(r"input +right +float32 +2x4", text)
    assert all(step["name"] in text for step in described["steps"])
    assert "Peak memory" in text


def test_inspect_loads_no_code_and_shows_names_as_text(cli, pair):
    name = "[bold]a[/x] :smile: \x1b[2J\n\u202e"
    artifact = read_artifact(pair[1])
    left, right = artifact.entries["forward"].signature.inputs
    inputs = dataclasses.replace(left, name=name), right
    code = dataclasses.replace(
        variants(artifact)[0], isa=name, library=b"not code", pool=b"nor this"
    )
    write_artifact(with_fields(artifact, inputs=inputs, variants=(code,)), "odd.tsm")

    shown = r"[bold]a[/x] :smile: \x1b[2J\n\u202e"
    assert cli.succeeds("inspect", "odd.tsm").count(shown) == 2
    assert json.loads(cli.succeeds("inspect", "odd.tsm", "--json"))["inputs"][0]["name"] == name
    assert "\x1b" not in cli.fails("run", "odd.tsm", "-o", "out.npz")


@pytest.mark.parametrize("words", [["inspect"], ["bench"], ["run", "-o", "out.npz"]])
def test_a_file_that_is_no_model_is_refused(cli, words):
    assert f"not a {'Tensmith ' * (words != ['bench'])}model" in cli.fails(*words, "left.npy")
    assert "No such file" in cli.fails(*words, "absent.tsm")
