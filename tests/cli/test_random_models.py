import numpy as np
import pytest

NOISY = """
class Noisy(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) + torch.randn(3)

def build():
    return Noisy(4, 3)
"""


@pytest.mark.long
def test_a_model_that_draws_is_checked_seeded_and_profiled(cli, write):
    write("net.py", NOISY)
    outcome = cli("compile", "net.py:build", "--input-shape", "2x4")
    assert outcome.status == 0 and "agree with eager" in outcome.out, outcome.err
    np.save("x.npy", np.ones((2, 4), np.float32))

    def run(*seed):
        assert cli("run", "net.tsm", "x.npy", "-o", "y.npy", *seed).status == 0
        return np.load("y.npy").tobytes()

    assert run("--seed", "1") == run("--seed", "1")
    assert len({run("--seed", "1"), run("--seed", "2"), run(), run()}) == 4
    for command in ("profile", "bench", "inspect"):
        assert cli(command, "net.tsm").status == 0
    int8 = "--precision", "int8", "--calibration", "random", "--report"
    outcome = cli("compile", "net.py:build", "--input-shape", "2x4", *int8)
    assert outcome.status == 0 and "is not measured" in outcome.out, outcome.err
