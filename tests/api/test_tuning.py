import pytest
import torch
from torch import nn

import tensmith
from tensmith.runtime.executable import Executable
from tensmith.targets.cpu import tuning


@pytest.mark.parametrize(("seconds", "rank"), [((1, 0.9, 0.5), 2), ((1, 0.99, 1.5), 0)])
def test_a_tile_that_is_clearly_faster_is_kept(monkeypatch, seconds, rank):
    layers = nn.Linear(64, 200), nn.ReLU(), nn.Linear(200, 96)
    model, x, timed = nn.Sequential(*layers).eval(), torch.randn(50, 64), []

    def time_steps(executable, arrays):
        timed.append(executable.run(arrays)[0])
        return [seconds[(len(timed) - 1) % tuning.RANKS]]

    monkeypatch.setattr(Executable, "time_steps", time_steps)
    plain, tuned = tensmith.compile(model, (x,)), tensmith.compile(model, (x,), tune=True)
    assert tuned._latest.options.target.tile_rank == rank
    assert (tuned.source == plain.source) == (rank == 0)
    assert all(torch.equal(torch.as_tensor(y), plain(x)) for y in (*timed, tuned(x)))


def test_only_this_cpu_can_be_timed():
    with pytest.raises(tensmith.TensmithError, match="not for aarch64"):
        tensmith.compile(nn.ReLU(), tune=True, target="aarch64")
