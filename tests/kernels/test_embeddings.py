"""Bags of embeddings, `max_norm`, and fake quantisation."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from oracle import check, small_integers
from torch import nn
from torch.export import Dim

import tensmith
from tensmith import TensmithError

INDEX, OFFSETS = torch.tensor([3, 1, 1, 0, 6, 2, 1, 5]), torch.tensor([0, 0, 3, 4, 4, 8])


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags(mode):
    def model(index, table, offsets):
        weights = table[index, 0] if mode == "sum" else None
        return (
            F.embedding_bag(index, table, offsets, mode=mode, per_sample_weights=weights),
            F.embedding_bag(index, table, offsets, mode=mode, include_last_offset=True),
            F.embedding_bag(index.view(4, 2).int(), table, mode=mode, padding_idx=1),
        )

    table = small_integers(7, 19)
    table[1, 4] = table[6, 5] = table[0, 6] = math.nan
    check(model, INDEX, table, OFFSETS)


def test_bags_of_dynamic_sizes_check_their_offsets():
    bag = nn.EmbeddingBag(7, 5)
    axes = {0: Dim("n", min=2)}, {0: Dim("bags")}
    fast = tensmith.compile(bag, (INDEX, OFFSETS), dynamic_shapes=axes)
    for index, offsets in ((INDEX[:5], OFFSETS[:3]), (INDEX.repeat(9), OFFSETS * 7)):
        torch.testing.assert_close(fast(index, offsets), bag(index, offsets))
    for offsets in ([1, 2], [0, 9], [0, 5, 2], [0, -1]):
        with pytest.raises(TensmithError, match="offset"):
            fast(INDEX, torch.tensor(offsets))


@pytest.mark.sample(2)
@pytest.mark.parametrize("order", [0.5, 1, 2, 3, math.inf])
@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_max_norm_changes_the_weight_as_eager_does(kind, order, tmp_path):
    eager = kind(50, 6, max_norm=1.5, norm_type=float(order))
    model, before = copy.deepcopy(eager), eager.weight.detach().clone()
    fast = tensmith.compile(model, (INDEX.view(2, 4),))
    fast.save(tmp_path / "model.tsm")
    loaded = tensmith.load(tmp_path / "model.tsm")
    for index in (INDEX.view(2, 4), INDEX.view(2, 4) * 2):
        expected = eager(index)
        torch.testing.assert_close(fast(index), expected)
        torch.testing.assert_close(torch.from_numpy(loaded(index.numpy())), expected)
        torch.testing.assert_close(model.weight, eager.weight)
    assert not torch.equal(model.weight, before)


@pytest.mark.sample(2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_fake_quantisation_is_exact(dtype):
    def model(x, scales, zeros):
        wild = x.index_fill(0, zeros[:1].long(), math.inf).index_fill(1, zeros[:1].long(), math.nan)
        return (
            torch.fake_quantize_per_tensor_affine(wild, 0.1, 3, -128, 127),
            torch.fake_quantize_per_tensor_affine(wild, scales[1], zeros[1], 0, 15),
            torch.fake_quantize_per_channel_affine(x, scales, zeros, 1, 0, 255),
            torch.fake_quantize_per_channel_affine(x, scales, zeros + 0.3, 1, 0, 255),
            torch._fake_quantize_learnable_per_tensor_affine(
                x, scales[:1], scales[2:] * 99, 0, 255
            ),
            torch._fake_quantize_learnable_per_channel_affine(x, scales, scales * 99, 1, 0, 255),
        )

    x = (torch.arange(-600, 600) / 40).view(20, 3, 20).to(dtype)
    inputs = x, torch.tensor([0.05, 0.3, 0.11]), torch.tensor([1, 7, 200], dtype=torch.int32)
    fast = tensmith.compile(model)
    torch.testing.assert_close(fast(*inputs), model(*inputs), rtol=0, atol=0)
    with pytest.raises(TensmithError, match="zero point"):
        fast(*inputs[:2], inputs[2] * 2)
