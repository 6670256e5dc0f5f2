"""ONNX Runtime's interface, and life without PyTorch."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as real
import pytest

import tensmith
from onnx_files.making import assert_same, normal, parsed
from tensmith import TensmithError
from tensmith.compat import onnxruntime as ours
from tensmith.compat.onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

TEXT = """g (float[batch, 64] x, float[?, 1] gain) => (float[batch, 64] y, int64[batch] best) {
    t = MatMul(x, w)  y = Mul(t, gain)  best = ArgMax<axis=1, keepdims=0>(y)
}"""


def feed(rows, gains=None):
    return {"x": normal(rows, 64), "gain": normal(gains or rows, 1)}


def write(path, seed=0, **options):
    model = parsed(TEXT, w=normal(64, 64, seed=seed) / 8)
    model.producer_name, model.model_version = "someone", 3
    onnx.helper.set_model_props(model, {"labels": "a,b"})
    onnx.save(model, path, **options)
    return path


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "m.onnx")


@pytest.mark.parametrize("as_bytes", [False, True])
def test_a_session_answers_as_onnx_runtime_does_when_new_and_when_cached(path, as_bytes):
    source, theirs = path.read_bytes() if as_bytes else path, real.InferenceSession(path)
    for is_cached in (False, True):
        session = ours.InferenceSession(source, providers=ours.get_available_providers())
        assert (session._model is None) == is_cached
        for method in ("get_inputs", "get_outputs"):
            a, b = (
                [(x.name, x.type, x.shape) for x in getattr(s, method)()] for s in (session, theirs)
            )
            assert a == b
        for name, value in vars(session.get_modelmeta()).items():
            assert value == getattr(theirs.get_modelmeta(), name)
        lists = {name: x.tolist() for name, x in feed(2).items()}
        for names, given in [(None, feed(3)), (["best"], lists), ([], feed(4, 1))]:
            assert_same(session.run(names, given), theirs.run(names, given))


def test_a_changed_file_or_its_changed_data_is_built_again(tmp_path):
    for seed in (0, 1):
        (tmp_path / "w").unlink(missing_ok=True)
        write(tmp_path / "new.onnx", seed, save_as_external_data=True, location="w")
        if not seed:
            (tmp_path / "new.onnx").rename(tmp_path / "m.onnx")
        for path in (tmp_path / "m.onnx", write(tmp_path / "whole.onnx", seed)):
            assert_same(*(x.InferenceSession(path).run(None, feed(2)) for x in (ours, real)))


def test_a_cached_session_never_mixes_two_models(path):
    ours.InferenceSession(path)
    session, before = ours.InferenceSession(path), real.InferenceSession(path).run(None, feed(2))
    write(path, seed=1)
    assert_same(session.run(None, feed(2)), before)
    with pytest.raises(TensmithError, match="file has changed"):
        session.run(None, feed(4, 1))


def test_threads_share_a_session(path):
    session, theirs = ours.InferenceSession(path), real.InferenceSession(path)
    feeds = [feed(1 + n % 7) if n % 5 else feed(4, 1) for n in range(80)]
    with ThreadPoolExecutor(6) as pool:
        for given, results in zip(
            feeds, pool.map(lambda x: session.run(None, x), feeds), strict=True
        ):
            assert_same(results, theirs.run(None, given))
    assert len(session._model._builds) == 1  # for the one shape that broadcasts


def test_options(path):
    options = ours.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = ours.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.add_free_dimension_override_by_name("batch", 2)
    with pytest.warns(UserWarning, match="CUDAExecutionProvider is not available"):
        session = ours.InferenceSession(path, options, [("CUDAExecutionProvider", {})])
    assert session.get_inputs()[0].shape == [2, 64]
    assert session._cached[0].__self__.threads == 1
    with pytest.raises(TensmithError, match="terminate"):
        session.run(None, feed(2), ours.RunOptions(terminate=True))


@pytest.mark.parametrize(
    "names, given, message",
    [
        (["z"], feed(2), "no output 'z'"),
        (None, {"x": normal(2, 64)}, "'gain' is missing"),
        (None, feed(2) | {"other": normal(1)}, "got 'other'"),
        (None, feed(2) | {"x": np.zeros((2, 64))}, "expected dtype float32"),
        (None, feed(2) | {"x": normal(2, 63)}, r"expected shape \(batch, 64\)"),
    ],
)
def test_mistakes(path, names, given, message):
    with pytest.raises(InvalidArgument, match=message):
        ours.InferenceSession(path).run(names, given)


def test_compiling_quantising_saving_and_running_need_no_torch(path):
    script = """
import sys
sys.modules["torch"] = None
import numpy as np, tensmith
r = np.random.default_rng(0)
gain = np.ones((4, 1), np.float32)
batches = [{"x": r.standard_normal((4, 64), np.float32), "gain": gain} for _ in range(16)]
fast = tensmith.compile("m.onnx", precision="int8", calibration=batches, outputs=["y"])
assert 0 < fast.report().error < 0.02
fast.save("m.tsm")
exact = tensmith.compile("m.onnx")(**batches[0])[0]
error = np.linalg.norm(tensmith.load("m.tsm")(**batches[0]) - exact) / np.linalg.norm(exact)
assert 1e-4 < error < 0.02, error
from tensmith.cli import main
assert main("compile m.onnx --verify --precision int8 --calibration random".split()) == 0
"""
    subprocess.run([sys.executable, "-c", script], cwd=path.parent, check=True)


def test_the_python_in_the_manual(tmp_path, monkeypatch):
    page = Path(__file__).parents[2].joinpath("docs/onnx.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    onnx.save(parsed("g (float[N] x) => (y) { y = Exp(x) }"), "model.onnx")
    first, second = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    for code in (first, second):
        exec(code, names := {"x": normal(3)})
        assert_same([names["y"]], [np.exp(normal(3))])


def test_a_profile_has_the_names_of_the_nodes(tmp_path):
    model = parsed("g (float[N, 64] x) => (y) { y = MatMul(x, w) }", w=normal(64, 64))
    model.graph.node[0].name = "/encoder/query/MatMul"
    compiled = tensmith.compile(model)
    tensmith.profiler.start(str(tmp_path / "run"))
    compiled(normal(2, 64))
    tensmith.profiler.finalize()
    assert '"query"' in (tmp_path / "run.hatchet").read_text()
