"""Packed sequences, which torch.export cannot trace by itself."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import tensmith
from tensmith import TensmithError

LAYERS = {
    "lstm": lambda: nn.LSTM(4, 3),
    "projected": lambda: nn.LSTM(4, 5, 2, bidirectional=True, proj_size=3),
    "gru": lambda: nn.GRU(4, 3, bidirectional=True, batch_first=True),
    "relu": lambda: nn.RNN(4, 3, nonlinearity="relu", bias=False),
}


class Encoder(nn.Module):
    def __init__(self, layer, is_sorted=False, total=None):
        super().__init__()
        self.layer, self.is_sorted, self.total = layer, is_sorted, total

    def forward(self, x, lengths, state=None):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=self.is_sorted)
        outputs, state = self.layer(PackedSequence(packed.data * 2, *packed[1:]), state)
        padded = pad_packed_sequence(outputs, True, padding_value=-1, total_length=self.total)
        return padded, state, outputs.data, outputs.batch_sizes


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", LAYERS)
def test_one_build_serves_all_lengths(name, builds):
    model, x = Encoder(LAYERS[name]()).eval(), torch.randn(3, 5, 4)
    fast = tensmith.compile(model)
    for lengths in map(torch.tensor, ([5, 2, 3], [1, 4, 4], [1, 1, 1])):
        torch.testing.assert_close(fast(x, lengths), model(x, lengths))
    assert len(builds) == 1


@pytest.mark.long
def test_a_file_with_dynamic_sizes_and_a_first_state(tmp_path):
    def inputs(*lengths):
        count = len(lengths)
        return torch.randn(count, 9, 4), torch.tensor(lengths), torch.randn(2, count, 3)

    model, batch = Encoder(LAYERS["gru"]()).eval(), Dim("batch", max=9)
    axes = {0: batch, 1: Dim("time", max=20)}, {0: batch}, {1: batch}
    tensmith.compile(model, inputs(3, 9, 2), dynamic_shapes=axes).save(tmp_path / "model.tsm")
    for given in (inputs(4), inputs(2, 7, 7, 1, 8)):
        (padded, _), state, *_ = tensmith.load(tmp_path / "model.tsm")(*(x.numpy() for x in given))
        (expected, _), last, *_ = model(*given)
        torch.testing.assert_close(list(map(torch.from_numpy, (padded, state))), [expected, last])


def test_bad_lengths_fail_the_call():
    model, x = Encoder(LAYERS["lstm"](), is_sorted=True, total=4).eval(), torch.randn(3, 5, 4)
    fast, good = tensmith.compile(model), torch.tensor([3, 3, 1])
    torch.testing.assert_close(fast(x, good), model(x, good))
    for lengths in ([3, 2, 0], [2, 3, 1], [6, 2, 1], [5, 2, 1]):
        with pytest.raises(TensmithError, match="length"):
            fast(x, torch.tensor(lengths))
