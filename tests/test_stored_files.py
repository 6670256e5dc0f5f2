"""A file of each format, as the release that introduced it wrote it. Never write these again."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from runtime.fuzzer import members_of, rebuilt
from runtime.handmade import run_python

import tensmith
from tensmith import profiler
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


class Log(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = torch.nn.Buffer(torch.zeros(8, 1 << 17))

    def forward(self, x, at):
        self.rows[at] += x
        return self.rows.sum(0)


@pytest.fixture(scope="module")
def new_file(tmp_path_factory):
    path, inputs = (
        tmp_path_factory.mktemp("new") / "m.tsm",
        (torch.ones(1 << 17), torch.tensor([0])),
    )
    tensmith.compile(Log(), inputs, threads=2).save(path)
    return path


@only_x86
@pytest.mark.parametrize("first", ["earliest", "old", "new"])
def test_old_and_new_files_share_whichever_pool_is_first(first, new_file):
    script = """
        import os, sys, numpy as np, tensmith
        first, *paths = sys.argv[1:]
        paths = dict(zip(("earliest", "old", "new"), paths))
        alone = len(os.listdir("/proc/self/task"))
        models = {x: tensmith.load(paths[x], threads=2) for x in dict.fromkeys((first, *paths))}
        serial, x = tensmith.load(paths["old"], threads=1), np.ones((20_000, 16), "float32")
        for row in range(2):
            a, b = (model(x, x[:, :2].copy()) for model in (models["old"], serial))
            y = models["new"](np.ones(1 << 17, "float32"), np.array([row]))
            print(f"{models['earliest'](x[:16].reshape(8, 32))[7, 0]:.5f}", (a == b).all(), *set(y))
        print(len(os.listdir("/proc/self/task")) - alone)
    """
    paths = STORED / "format-1.tsm", STORED / "tracker-1.tsm", new_file
    lines = run_python(script, first, *paths).splitlines()
    assert lines == ["-0.21552 True 1.0", "-0.21552 True 2.0", "1"]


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


# What the release of formats 1 and 2 gave for the files below. `tracker` has a dynamic number of
# rows, adds to its state, and adds to its second input. Its pickle is from after two calls.
RELEASED = dict(np.load(STORED / "results-1.npz"))


def check_tracker(model, calls):
    for n in calls:
        seen = np.ones((2, len(RELEASED[f"x{n}"])), np.float32).T  # strided, for more than one row
        assert model(RELEASED[f"x{n}"], seen).tobytes() == RELEASED[f"y{n}"].tobytes()
        assert seen.tobytes() == RELEASED[f"seen{n}"].tobytes()


def edited(path, folder, edit):
    """A copy in which `edit` has changed each JSON document."""
    documents = {}
    for name, data in members_of(file := path.read_bytes()).items():
        if name.endswith(".json"):
            edit(document := json.loads(data))
            documents[name] = json.dumps(document).encode()
    (folder / path.name).write_bytes(rebuilt(file, documents))
    return folder / path.name


@only_x86
def test_an_old_file_has_sessions_state_and_pickles():
    model = tensmith.load(STORED / "tracker-1.tsm")
    check_tracker(model, [0, 1])
    with pytest.raises(tensmith.TensmithError, match="expected 1 like"):
        model(RELEASED["x1"], np.ones((2, 2), np.float32))
    fresh, moved, pickled = model.session(), model.session(), pickle.loads(pickle.dumps(model))
    moved.state = model.state
    check_tracker(fresh, [0, 1])
    for each in (model, fresh, moved, pickled):
        check_tracker(each, [2])
        assert each.state["total"].tobytes() == RELEASED["total"].tobytes()
        assert each.state["calls"] == 3
        each.reset_state()
        check_tracker(each, [0])


@only_x86
def test_an_old_pickle_goes_on_where_it_stopped():
    model = pickle.loads((STORED / "tracker-1.pickle").read_bytes())
    check_tracker(model, [2])
    check_tracker(model.session(), [0, 1, 2])


@only_x86
@pytest.mark.parametrize("names", [None, ["v", "v", "w"], ["v", "v", "v.1"]], ids=str)
def test_old_variables_of_one_name_stay_apart(names, tmp_path):
    """The builder renamed the second `v`, but the format, which went by position, had no rule."""

    def rename(manifest):
        for spec, name in zip(manifest["model"]["state"], names, strict=True):
            spec["name"] = name

    path = STORED / "namesakes-1.tsm"
    model = tensmith.load(edited(path, tmp_path, rename) if names else path)
    for expected in RELEASED["namesakes"]:
        assert model(x=RELEASED["x0"][0, :3])["y"].tobytes() == expected.tobytes()
        model = pickle.loads(pickle.dumps(model))
    assert len(model.state) == 3


@only_x86
def test_an_old_artifact_is_rewritten_in_the_present_format(tmp_path):
    for name in ("tracker-1.tsm", "format-2.tsm"):
        write_artifact(read_artifact(STORED / name), tmp_path / name)
        assert f'{{"format":{FORMAT_VERSION},'.encode() in (tmp_path / name).read_bytes()
        assert tensmith.load(tmp_path / name).plan == tensmith.load(STORED / name).plan
    check_tracker(tensmith.load(tmp_path / "tracker-1.tsm"), [0, 1, 2])
    x = torch.arange(48.0).reshape(3, 16) % 5
    assert np.array_equal(tensmith.load(tmp_path / "format-2.tsm")(x.numpy()), counted(x, 11))


@only_x86
def test_an_old_file_with_state_is_traced(tmp_path):
    model = tensmith.load(STORED / "tracker-1.tsm")
    profiler.start(str(tmp_path / "p"), data="trace")
    try:
        check_tracker(model, [0, 1, 2])
    finally:
        profiler.finalize()
    events = json.loads((tmp_path / "p.chrome_trace").read_text())["traceEvents"]
    kinds = [x["cat"] for x in events if x["ph"] == "X"]
    assert kinds.count("step") == 3 * len(model.plan) and "tasks" in kinds


def records_in(value):
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from records_in(child)


def test_unknown_fields_are_ignored_at_every_level(tmp_path):
    def add_fields(document):
        for record in list(records_in(document)):
            levels.update(record)
            record["from_a_later_release"] = {"values": [1, None]}

    levels, original = set(), STORED / "format-3.tsm"
    write_artifact(read_artifact(edited(original, tmp_path, add_fields)), tmp_path / "edited.tsm")
    write_artifact(read_artifact(original), tmp_path / "plain.tsm")
    assert (tmp_path / "edited.tsm").read_bytes() == (tmp_path / "plain.tsm").read_bytes()
    assert levels > {"format", "signature", "computed", "kind", "isa", "offset", "steps", "line"}


def test_a_required_feature_that_is_unknown_is_refused(tmp_path):
    fields = {"requires": ["sparse weights"], "weights": "what only such a reader understands"}
    path = edited(STORED / "format-3.tsm", tmp_path, lambda document: document.update(fields))
    with pytest.raises(tensmith.TensmithError, match=r'needs \["sparse weights"\].*upgrade'):
        tensmith.load(path)
