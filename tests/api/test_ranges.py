"""Every size in a declared range, and shapes that nobody declared."""

import ctypes

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.export import Dim
from torch.fft import fftfreq, rfftfreq
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close
from torch.utils._pytree import tree_map

import tensmith
from tensmith import TensmithError
from tensmith.core.symbolic import Condition, Dimension, maximum
from tensmith.frontends.torch.calling.coverage import Domain, Grid
from tensmith.runtime.tsm import read_artifact

L = Dim("L", max=20)
pytestmark = pytest.mark.filterwarnings("error:.*will refuse")

# Each takes rows of 3.
MODELS = {
    "head and tail": lambda x: (x[:5] * 2, x[-8:].sum(0)),
    "last by length": lambda x: x.gather(0, x[:1].sign().abs().long() * (x.shape[0] - 1)),
    "windows": lambda x: F.pad(x, (0, 0, 0, -x.shape[0] % 8)).view(-1, 8, 3).softmax(1),
    "one apart": lambda x: x * 2 if x.shape[0] == 1 else x * 3,
    "none apart": lambda x: x.new_ones(2) if x.shape[0] == 0 else x.mean(0),
    "squeeze": lambda x: x.squeeze() + 1,
    "threshold": lambda x: {"long": x + 1} if x.shape[0] > 6 else [x - 1, x],
    "parity": lambda x: x + 1 if x.shape[0] % 2 else x - 1,
    "pairs": lambda x: x.view(-1, 6).sum(1),
    "largest": lambda x: x.amax(0),
    "differences": lambda x: x[1:] - x[:-1],
    "convolution": lambda x: F.conv1d(x.T, torch.ones(2, 3, 4)),
    "repeats": lambda x: x.repeat_interleave((x[:, 0] * 2).abs().long(), dim=0),
    "frequencies": lambda x: (fftfreq(x.shape[0] + 1, 0.3), rfftfreq(x.shape[0] + 1)),
    "ragged": lambda x: pad_sequence([x[x[:, 0] > 0], x[2:]], padding_value=7, padding_side="left"),
    "ragged rows": lambda x: pad_sequence([x[x[:, 0] > 0], x[x[:, 0] <= 0]], batch_first=True),
}


def saved(fast, folder):
    fast.save(folder / "m.tsm")
    loaded = tensmith.load(folder / "m.tsm")
    return lambda x: tree_map(torch.from_numpy, loaded(x.numpy()))


@pytest.mark.sample(6)
@pytest.mark.parametrize("name", MODELS)
def test_a_file_serves_each_size_that_eager_takes_and_no_other(name, tmp_path):
    model = MODELS[name]
    fast = tensmith.compile(model, (torch.randn(12, 3),), dynamic_shapes=({0: L},))
    loaded = saved(fast, tmp_path)
    assert len(read_artifact(tmp_path / "m.tsm").entries) <= 8
    for length in range(21):
        x = torch.randn(length, 3)
        try:
            expected = model(x)
        except (RuntimeError, IndexError):
            with pytest.raises(TensmithError, match=f"L is {length}"):
                loaded(x)
        else:
            assert_close([loaded(x), fast(x)], [expected] * 2)
    with pytest.raises(TensmithError, match="from 0 to 20, got 21"):
        loaded(torch.ones(21, 3))


def test_a_batch_of_no_rows_needs_no_build_of_its_own(builds, tmp_path):
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(3, 2))
    fast = tensmith.compile(model, (torch.randn(0, 2, 4, 4),), dynamic_shapes=({0: L},))
    for x in (torch.randn(0, 2, 4, 4), torch.randn(7, 2, 4, 4)):
        assert_close(saved(fast, tmp_path)(x), model(x))
    assert len(builds) == 1


class Decoder(nn.Module):
    """Only one of its paths writes the buffer that both read."""

    def __init__(self):
        super().__init__()
        self.last, self.linear = nn.Buffer(torch.zeros(256)), nn.Linear(256, 256)

    def forward(self, x):
        y = self.linear(x + self.last)
        if x.shape[0] == 1:
            self.last.copy_(y[0])
        return y


def test_traces_share_weights_and_state_under_one_entry(tmp_path):
    model, axes = Decoder().requires_grad_(False), ({0: L},)
    loaded = saved(tensmith.compile(model, (torch.ones(4, 256),), dynamic_shapes=axes), tmp_path)
    for x in (torch.randn(length, 256) for length in (3, 1, 5, 1, 0, 2)):
        assert_close(loaded(x), model(x))
    assert list(tensmith.load(tmp_path / "m.tsm").entries) == ["forward"]
    assert read_artifact(tmp_path / "m.tsm").weights.size < 1.1 * model.linear.weight.nbytes


def test_sizes_that_cannot_be_traced_are_named_when_saving(tmp_path):
    def model(x):
        return x * 2 if x.shape[0] > 1 or x.sum() > 0 else -x

    fast = tensmith.compile(model, (torch.ones(4),), dynamic_shapes=({0: Dim("L", min=1)},))
    with pytest.warns(UserWarning, match="will refuse some sizes, as where L is 1: .*cannot trace"):
        loaded = saved(fast, tmp_path)
    with pytest.raises(TensmithError, match="L is 1"):
        loaded(torch.ones(1))


def test_the_c_interface_chooses_a_trace_and_asks_for_room(tmp_path):
    def model(x, counts):
        return x[:5].sum() + x.repeat_interleave(counts)

    example = torch.ones(9), torch.ones(9, dtype=torch.int64)
    tensmith.compile(model, example, dynamic_shapes=({0: L},) * 2).export(tmp_path / "m.so")
    library = ctypes.CDLL(str(tmp_path / "m.so"))
    library.m_message.restype = ctypes.c_char_p
    for length in (9, 5, 2, 1):
        x, counts = torch.randn(length), torch.full((length,), 3)
        result, extents = torch.zeros(3 * length), torch.zeros(1, dtype=torch.int64)
        pointers = [ctypes.c_void_p(y.data_ptr()) for y in (x, counts, result, extents)]
        short, enough = (
            library.m_run(ctypes.c_int64(length), ctypes.c_int64(room), *pointers, None)
            for room in (3 * length - 1, 3 * length)
        )
        assert b"call again with more" in library.m_message(short) and enough == 0
        assert_close((result, int(extents)), (model(x, counts), 3 * length))


@given(st.integers(0, 100_000), st.integers(1, 9), st.integers(1, 70))
def test_the_grid_finds_a_lone_size_that_a_guard_leaves_out(size, factor, other):
    n, m = Dimension("n", 0, 1 << 30, 200_000), Dimension("m", 1, 70, other)
    excess = factor * (n.expr - size)
    guard = Condition(maximum(excess, -excess) - 1, "")
    grid = Grid(Domain([(n.expr, m.expr)], [n, m], [guard]), [])
    assert grid.shapes_at(grid.nearest()) == [(size, other)]
    grid.close(Domain([(size, m.expr)], [m], []))
    assert grid.nearest() is None


def test_undeclared_shapes_generalise_after_the_second(builds, tmp_path):
    model = nn.Sequential(nn.Linear(3, 4), nn.Softmax(1))
    fast = tensmith.compile(model)
    for rows in (5, 3, 4, 1, 9, 17, 5, 2, 40, 7):
        x = torch.randn(rows, 3)
        assert_close(fast(x), model(x))
    assert len(builds) == 2
    loaded = saved(fast, tmp_path)  # for the last shape alone
    assert_close(loaded(x), model(x))
    with pytest.raises(TensmithError, match=r"expected shape \(7, 3\)"):
        loaded(torch.ones(8, 3))


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x / len(x),
        lambda x: x + 1 if type(x.shape[0]) is int else x - 1,
        lambda x: (x, x.shape[0]),
        lambda x: torch.stack([row * n for n, row in enumerate(x)]),
    ],
)
def test_a_model_that_cannot_generalise_gets_static_builds(model):
    fast = tensmith.compile(model)
    for x in map(torch.randn, (2, 3, 4, 5)):
        assert_close(fast(x), model(x))


def test_a_build_is_tuned_again_for_far_more_work(builds):
    model = nn.Linear(512, 512)
    fast = tensmith.compile(model)
    for rows, count in ((1, 1), (2, 2), (60, 2), (500, 3), (900, 3), (3, 3)):
        x = torch.randn(rows, 512)
        assert_close(fast(x), model(x))
        assert len(builds) == count
