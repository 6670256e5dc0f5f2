"""`verify` and `dump`."""

import pytest
import torch
from torch import nn

import tensmith


class TwoFaced(nn.Module):
    def forward(self, x):
        return x + torch.compiler.is_compiling()


def test_verify_names_the_first_module_that_diverges():
    inner = nn.Sequential(nn.ReLU(inplace=True), TwoFaced(), nn.Linear(4, 4))
    verdict = tensmith.verify(nn.Sequential(nn.Linear(4, 4), inner), (torch.randn(2, 4),))
    assert not verdict and verdict.first_divergence == "1.1" and str(verdict).startswith("1.1 is")
    assert list(verdict.errors) == ["0", "1.0", "1.1", "1.2", "1", "(model)"]
    assert verdict.errors["0"] < 1e-6 < verdict.errors["1.1"]


def test_verify_leaves_state_and_inputs_alone():
    class Total(nn.Module):
        def forward(self, x):
            return self.sum.add_(x.mul_(2))

    model, x = nn.Sequential(Total()), torch.ones(2)
    model[0].register_buffer("sum", torch.zeros(2))
    assert tensmith.verify(model, x)
    assert (model[0].sum.tolist(), x.tolist()) == ([0, 0], [1, 1])


def test_dump_writes_every_stage_of_every_build(tmp_path):
    fast = tensmith.compile(nn.Linear(4, 4), dump=tmp_path / "new")
    for rows in (1, 2):
        fast(torch.ones(rows, 4))
    files = {path.name: path.read_text() for path in sorted((tmp_path / "new").glob("2.*"))}
    stages = [name.partition("-")[2] for name in files]
    assert stages[:2] == ["aten.txt", "imported.txt"] and "pack_weights.txt" in stages
    assert stages[-3:] == ["kernels.txt", "plan.txt", "model.c"]
    assert list(files.values())[-1].strip() == fast.source.strip()


def test_a_dump_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(tensmith.TensmithError, match="cannot dump into"):
        tensmith.compile(torch.neg, torch.ones(1), dump=tmp_path / "file")
