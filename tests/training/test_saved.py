"""Scikit-learn's digits, learnt through `train_step`, and from a saved step with no PyTorch."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn.datasets import load_digits
from torch import nn, optim
from torch.testing import assert_close
from trainees import Classifier, Twin, published

import tensmith

ON_THE_DEVICE = """
import sys; sys.modules["torch"] = None
import numpy as np, tensmith
step, data = tensmith.load("step.tsm"), np.load("digits.npz")
for number, batch in enumerate(zip(data["images"], data["labels"])):
    if number == 100:
        step.state["optimizer.param_groups.0.lr"] = 0.002
        step.save("step.tsm")
        step = tensmith.load("step.tsm")
    step(*batch)
step.save_weights("model.safetensors")
"""


def test_digits_reach_eagers_accuracy(tmp_path):
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    pixels, order = pixels.float().view(-1, 1, 8, 8) / 16, torch.randperm(len(labels))
    held_out, batches = order[:400], order[400:][torch.randint(len(order) - 400, (200, 32))]
    features = nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    model = Classifier(*features, nn.Linear(144, 10))
    optimizer, from_file = optim.Adam(model.parameters(), 0.01), copy.deepcopy(model)
    twin = Twin(model, optimizer)
    step = tensmith.train_step(model, optimizer, (pixels[:32], labels[:32]))
    step.save(tmp_path / "step.tsm")
    for number, batch in enumerate(batches):
        for own in (optimizer, twin.optimizer):
            own.param_groups[0]["lr"] = 0.01 if number < 100 else 0.002
        step(pixels[batch], labels[batch])
        twin(pixels[batch], labels[batch])
    np.savez(tmp_path / "digits.npz", images=pixels[batches], labels=labels[batches])
    subprocess.run([sys.executable, "-c", ON_THE_DEVICE], cwd=tmp_path, check=True)
    from_file.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert_close(from_file.state_dict(), model.state_dict(), rtol=0, atol=0)
    ours, eagers = (
        (x.eval().layers(pixels[held_out]).argmax(1) == labels[held_out]).sum()
        for x in (model, twin.model)
    )
    assert ours >= eagers - 1 >= 0.96 * 400


@pytest.mark.long
def test_tied_weights_come_back_under_all_their_names(tmp_path):
    model, arguments = published("llama")
    step = tensmith.train_step(model, optim.AdamW(model.parameters()))
    step(**arguments(2))
    step.save(tmp_path / "step.tsm")
    loaded, batch = tensmith.load(tmp_path / "step.tsm"), arguments(2)
    assert loaded(**batch)["loss"] == step(**batch).loss.item()
    loaded.save_weights(tmp_path / "model.safetensors")
    assert_close(load_file(tmp_path / "model.safetensors"), model.state_dict(), rtol=0, atol=0)
