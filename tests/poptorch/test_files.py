"""Saving, loading, attaching and destroying a wrapped model."""

import pytest
import torch
from poptorch_models import Regression, Weighted, assert_same_weights, batch, eager_step, twins
from torch.testing import assert_close

import tensmith.compat.poptorch as poptorch
from tensmith.compat.poptorch import Error, Options


@pytest.mark.long
def test_training_goes_on_from_a_file(tmp_path):
    (model, twin), (x, y), path = twins(Regression()), batch(), tmp_path / "new" / "model.poptorch"
    optimizer = poptorch.optim.AdamW(model.parameters(), 0.1, loss_scaling=2.0)
    training = poptorch.trainingModel(model, Options().deviceIterations(2), optimizer)
    training(x, y)
    training.save(path)
    training.destroy()
    seen = []
    loaded = poptorch.load(path, edit_opts_fn=seen.append)
    assert loaded.isCompiled() and seen == [loaded.options] and loaded.model is not model
    loaded(x, y)
    theirs = torch.optim.AdamW(twin.parameters(), 0.1)
    for rows in [slice(2), slice(2, 4)] * 2:
        eager_step(twin, theirs, x[rows], y[rows])
    assert_same_weights(loaded.model, twin)


def test_inference_from_a_file_and_what_is_refused(tmp_path):
    model, (x, _), path = Regression(), batch(), tmp_path / "model.poptorch"
    inference = poptorch.inferenceModel(model)
    with pytest.raises(Error, match="save needs a model that is compiled"):
        inference.save(path)
    inference.compileAndExport(tmp_path, x)
    loaded = poptorch.load(path)
    with pytest.raises(Error, match=r"compiled for shape \(4, 3\)"):
        loaded(x[:2])
    assert_close(loaded(x), model(x))
    with pytest.raises(Error, match="its iterations is 1, and this model's is 2"):
        poptorch.load(path, lambda options: options.deviceIterations(2))
    with pytest.raises(Error, match="that inferenceModel wraps"):
        poptorch.trainingModel(model).loadExecutable(path)
    with pytest.raises(Error, match="other modules"):
        poptorch.inferenceModel(torch.nn.Sequential(model)).loadExecutable(path)
    whole = path.read_bytes()
    with pytest.raises(Error, match="cannot write"):
        inference.save(path / "below")
    for data, message in (
        (b"", "did not write it"),
        (whole[:40], "damaged"),
        (whole[:-99], "Error"),
    ):
        path.write_bytes(data)
        with pytest.raises(Error, match=f"cannot load .*{message}"):
            poptorch.load(path)
    with pytest.raises(Error, match="No such file"):
        poptorch.load(tmp_path / "none")


def test_an_executable_loads_with_no_unpickling(tmp_path, monkeypatch):
    model, (x, y), path = Weighted(lambda out, y: out * y), batch(), tmp_path / "model"
    with pytest.raises(Error, match=r"cannot be pickled.*export_model=False"):
        (first := poptorch.inferenceModel(model)).compileAndExport(path, x, y)
    assert not path.exists()
    first.compileAndExport(path, x, y, export_model=False)
    with pytest.raises(Error, match="call its loadExecutable"):
        poptorch.load(path)
    model.function = torch.mul
    first.save(path)
    monkeypatch.delattr(torch, "load")
    (second := poptorch.inferenceModel(model)).loadExecutable(path)
    assert second.isCompiled()
    assert_close(second(x, y), model(x, y))


def test_attaching_and_destroying():
    inference, x = poptorch.inferenceModel(torch.neg), torch.ones(2)
    assert not inference.isAttachedToDevice()
    inference.compile(x)
    with pytest.raises(Error, match="already attached"):
        inference.attachToDevice()
    inference.detachFromDevice()
    with pytest.raises(Error, match="not attached"):
        inference.detachFromDevice()
    assert inference(x).equal(-x) and inference.isAttachedToDevice()
    inference.detachFromDevice()
    inference.attachToDevice()
    inference.destroy()
    assert not inference.isCompiled() and not inference.isAttachedToDevice()
    assert inference(x[:1]).equal(-x[:1])
