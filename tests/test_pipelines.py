"""Whole jobs, each as one saved file."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.export import Dim
from torch.testing import assert_close
from torch.utils._pytree import tree_map

import tensmith

pytestmark = pytest.mark.filterwarnings("error:.*will refuse")


def saved(model, example, axes, folder):
    tensmith.compile(model, example, dynamic_shapes=axes).save(folder / "m.tsm")
    loaded = tensmith.load(folder / "m.tsm")
    return lambda *inputs: tree_map(torch.from_numpy, loaded(*(x.numpy() for x in inputs)))


class Detector(nn.Module):
    """From the bytes of a picture to its boxes, in pixels."""

    def __init__(self, detr, side):
        super().__init__()
        self.detr, self.side = detr, side
        self.mean = nn.Buffer(torch.tensor([0.485, 0.456, 0.406])[:, None, None])
        self.deviation = nn.Buffer(torch.tensor([0.229, 0.224, 0.225])[:, None, None])

    def forward(self, image, threshold):
        height, width, _ = image.shape
        pixels = image.permute(2, 0, 1)[None]
        if self.side:
            pixels = F.interpolate(pixels, (self.side,) * 2, mode="bilinear", antialias=True)
        found = self.detr((pixels / 255 - self.mean) / self.deviation)
        scores, labels = found.logits[0].softmax(-1)[:, :-1].max(-1)
        centres, sides = found.pred_boxes[0].split(2, -1)
        corners = torch.cat([centres - sides / 2, centres + sides / 2], -1)
        boxes = corners * torch.tensor([width, height, width, height])
        kept = scores > threshold
        return {"boxes": boxes[kept], "labels": labels[kept], "scores": scores[kept]}


@pytest.mark.long
@pytest.mark.parametrize("side", [None, 96])
def test_detr_from_bytes_of_any_size_to_boxes(side, tmp_path):
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16, 16, 32], depths=[1] * 4, out_features=["stage4"]
    )
    config = transformers.DetrConfig(
        backbone_config=backbone, d_model=32, num_queries=12, num_labels=5, init_std=0.3
    )
    config.update({"encoder_layers": 1, "decoder_layers": 2})
    model = Detector(transformers.DetrForObjectDetection(config), side).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if "backbone" not in name:
            weight.normal_(float("norm.weight" in name), weight.shape[-1] ** -0.5)
    model.detr.model.query_position_embeddings.weight.normal_(0, 5)

    def picture(*sides):
        return torch.randint(256, (*sides, 3), dtype=torch.uint8)

    axes = {0: Dim("height", min=1, max=2000), 1: Dim("width", min=1, max=2000)}, None
    loaded = saved(model, (picture(120, 160), torch.tensor(0.5)), axes, tmp_path)
    for sides in ((120, 160), (333, 77), (20, 31), (1, 50)):
        image, thresholds = picture(*sides), [torch.tensor(0.0), torch.tensor(1.0)]
        if min(sides) > 64:  # With one feature to look at, all queries find the same.
            scores = model(image, thresholds[0])["scores"].sort().values
            gap = scores.diff().argmax()
            thresholds.append(scores[gap : gap + 2].mean())
            assert scores.diff().max() > 0.005
        for threshold in thresholds:
            assert_close(loaded(image, threshold), model(image, threshold), rtol=1e-3, atol=1e-3)


class Experts(nn.Module):
    """Each expert computes only the tokens that chose it."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(32, 4)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(32, 48), nn.SiLU(), nn.Linear(48, 32)) for _ in range(4)
        )

    def forward(self, x):
        shares, picks = self.router(x).softmax(-1).topk(2)
        total = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            token, rank = torch.where(picks == number)
            total.index_add_(0, token, expert(x[token]) * shares[token, rank, None])
        return total


def test_a_mixture_of_experts(tmp_path):
    model = Experts().requires_grad_(False)
    loaded = saved(model, (torch.randn(10, 32),), ({0: Dim("tokens", max=512)},), tmp_path)
    for x in (torch.randn(count, 32) for count in (10, 1, 0, 300)):
        assert_close(loaded(x), model(x))


@pytest.mark.long
def test_the_experts_of_mixtral(tmp_path):
    config = transformers.MixtralConfig(
        vocab_size=50,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_local_experts=4,
        initializer_range=0.3,
        use_cache=False,
    )
    model = transformers.MixtralModel(config).eval().requires_grad_(False)
    axes = ({1: Dim("tokens", min=1, max=64)},)
    loaded = saved(model, (torch.randint(50, (1, 9)),), axes, tmp_path)
    for ids in (torch.randint(50, (1, count)) for count in (9, 1, 40)):
        expected = model(ids).last_hidden_state
        assert_close(loaded(ids)["last_hidden_state"], expected, rtol=1e-4, atol=1e-4)
