import pytest
import torch
from torch import nn

import tensmith
from tensmith.runtime.executable import Executable
from tensmith.targets.cpu import tuning


def test_the_fastest_tiles_are_kept_and_remembered(monkeypatch):
    layers = nn.Linear(64, 200), nn.ReLU(), nn.Linear(200, 96)
    model, x, timed = nn.Sequential(*layers).eval(), torch.randn(50, 64), []

    def time_steps(executable, arrays, calls):
        """The third build wins the first step, and none clearly wins the second."""
        timed.append(executable.run(arrays)[0])
        rank = (len(timed) - 1) % tuning.RANKS
        return [1 - 0.5 * (rank == 2), 1 - 0.01 * (rank == 1)]

    monkeypatch.setattr(Executable, "time_steps", time_steps)
    plain, tuned = tensmith.compile(model, (x,)), tensmith.compile(model, (x,), tune=True)
    assert tuned._latest.options.tile_ranks == (2, 0) and tuned.source != plain.source
    assert all(torch.equal(torch.as_tensor(y), plain(x)) for y in (*timed, tuned(x)))
    timed.clear()
    assert tensmith.compile(model, (x,), tune=True).source == tuned.source and not timed


def test_only_this_cpu_can_be_timed():
    with pytest.raises(tensmith.TensmithError, match="not for aarch64"):
        tensmith.compile(nn.ReLU(), tune=True, target="aarch64")
