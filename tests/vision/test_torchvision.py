"""torchvision's operators. `make test-vision` runs these, beside the PyTorch that it needs."""

import math

import pytest
import torch
import torch.nn.functional as F
from oracle import check
from shipping.machines import run_vector
from torch import nn
from torch.export import Dim
from torchvision import ops
from torchvision.ops import batched_nms

import tensmith
from tensmith import TensmithError, profiler

ROWS = {0: Dim("rows", min=0, max=5000)}


def boxes(count, side=60):
    corners = torch.rand(count, 2) * side - 5
    return torch.cat([corners, corners + torch.rand(count, 2) * side / 3], 1)


def regions(count, images=2):
    return torch.cat([torch.randint(images, (count, 1)), boxes(count)], 1)


def scores(count):
    """With many ties."""
    return torch.randint(50, (count,)) / 50


class Detector(nn.Module):
    """Two stages, in which the number of boxes depends on the data."""

    def __init__(self):
        super().__init__()
        self.stem, self.offsets = nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 18, 1)
        self.deformed, self.head = ops.DeformConv2d(16, 16, 3, padding=1), nn.Linear(64, 32)

    def forward(self, image, boxes, scores):
        x = self.stem(image).relu()
        x = self.deformed(x, self.offsets(x))
        boxes, scores = boxes[scores > 0.5], scores[scores > 0.5]
        boxes = boxes[batched_nms(boxes, scores, (boxes[:, 0] > 20).long(), 0.3)]
        return boxes, self.head(ops.roi_align(x, [boxes], 2, 0.25).flatten(1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_nms_of_any_number_of_boxes(dtype):
    def model(boxes, scores, classes):
        plain = [ops.nms(boxes, scores, limit) for limit in (-1, 0, 0.2, 0.5)]
        return *plain, batched_nms(boxes, scores, classes, 0.3)

    def inputs(count):
        # Above 1000 boxes, eager ends with an unstable sort.
        ranks = scores(count) if count <= 1000 else torch.randperm(count)
        return boxes(count).to(dtype), ranks.to(dtype), torch.randint(7, (count,))

    fast = tensmith.compile(model, inputs(40), dynamic_shapes=(ROWS,) * 3)
    for count in (0, 1, 2, 16, 33, 1000, 1001, 3000):
        given = inputs(count)
        torch.testing.assert_close(fast(*given), model(*given))


def test_nms_at_its_threshold_and_of_bad_boxes():
    def model(boxes, scores):
        return [scores[ops.nms(boxes, scores, limit)].sum() for limit in (0.1, 0.2, 0.25, 1 / 3)]

    whole, ranks = (boxes(200) / 4).round(), torch.randperm(200).float()
    check(model, whole, ranks)
    whole.view(-1)[::23], whole.view(-1)[::29], whole.view(-1)[::31] = math.nan, math.inf, -9
    ranks[::17] = math.nan
    assert torch.equal(
        tensmith.compile(lambda *x: ops.nms(*x, 0.2))(whole, ranks), ops.nms(whole, ranks, 0.2)
    )


@pytest.mark.parametrize("channels", [1, 19])
@pytest.mark.parametrize("is_aligned", [False, True])
def test_roi_align(is_aligned, channels):
    def model(x, regions):
        return [ops.roi_align(x, regions, (2, 3), 0.25, n, is_aligned) for n in (-1, 1, 2)]

    odd = torch.tensor([[0, 9, 9, 9, 9], [1, 30, 30, 4, 2], [1, -400, -90, 300, 500.0]])
    check(model, torch.randn(2, channels, 9, 12), torch.cat([regions(4), odd]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_roi_align_at_dynamic_sizes(dtype):
    def inputs(count, *shape):
        return torch.randn(shape).to(dtype), regions(count, shape[0]).round().to(dtype)

    model = ops.RoIAlign(4, 0.5, -1, aligned=True)
    axes = {0: Dim("images"), 2: Dim("height"), 3: Dim("width")}, ROWS
    fast = tensmith.compile(model, inputs(5, 2, 8, 20, 21), dynamic_shapes=axes)
    for sizes in ((0, 2, 8, 9, 9), (1, 1, 8, 1, 1), (70, 3, 8, 31, 17)):
        x, rois = inputs(*sizes)
        torch.testing.assert_close(fast(x, rois), model(x.double(), rois.double()).to(dtype))
    with pytest.raises(TensmithError, match="image is missing"):
        fast(x, rois + 3)


def test_a_huge_region_costs_no_more_than_the_image():
    fast = tensmith.compile(ops.RoIAlign(1, 1, -1))
    rois = torch.tensor([[0, 0, 0, 1e6, 1e6], [0, 0, 0, math.inf, 3], [0, math.nan, 0, 2, 2]])
    result = fast(torch.ones(1, 1, 4, 4), rois).flatten()
    torch.testing.assert_close(result, torch.tensor([16e-12, 0, 0]), rtol=1e-6, atol=0)


@pytest.mark.parametrize(("groups", "offset_groups"), [(1, 1), (2, 3), (12, 12), (3, 1)])
def test_deformable_convolution(groups, offset_groups):
    layer = ops.DeformConv2d(12, 24, (3, 2), (2, 1), (1, 2), (1, 2), groups, bias=groups != 2)

    def model(x, offsets, mask):
        return layer(x, offsets), layer(x, offsets, mask)

    taps = 6 * offset_groups
    inputs = torch.randn(2, 12, 9, 7), torch.randn(2, 2 * taps, 5, 9) * 3, torch.rand(2, taps, 5, 9)
    inputs[1][0, 0, 0, :3] = torch.tensor([math.inf, -math.inf, 1e20])
    torch.testing.assert_close(tensmith.compile(model)(*inputs), model(*inputs))


def test_deformable_convolution_at_dynamic_sizes():
    layer, sizes = ops.DeformConv2d(8, 5, 3, padding=1), {0: Dim("n"), 2: Dim("h"), 3: Dim("w")}
    example = torch.randn(2, 8, 6, 7), torch.randn(2, 18, 6, 7)
    fast = tensmith.compile(layer, example, dynamic_shapes=(sizes, sizes))
    for batch, *sides in ((1, 1, 1), (3, 17, 4)):
        inputs = torch.randn(batch, 8, *sides), torch.randn(batch, 18, *sides)
        torch.testing.assert_close(fast(*inputs), layer(*inputs))
    with pytest.raises(TensmithError, match="shape of the offsets"):
        tensmith.compile(layer, (example[0], example[1][..., 1:]))


def detector_inputs():
    return torch.randn(1, 3, 16, 16), boxes(50), scores(50)


def test_a_detector_as_a_file(tmp_path):
    model, (image, proposals, ranks) = Detector().eval(), detector_inputs()
    own = batched_nms.__code__
    tensmith.compile(model, (image, proposals, ranks)).save(tmp_path / "model.tsm")
    assert batched_nms.__code__ is own
    loaded = tensmith.load(tmp_path / "model.tsm")
    for inputs in ((image, proposals, ranks), (image, proposals, ranks * 0), detector_inputs()):
        results = loaded(*(x.numpy() for x in inputs))
        torch.testing.assert_close(tuple(map(torch.from_numpy, results)), model(*inputs))


def test_a_detector_in_int8():
    model, data = Detector().eval(), [detector_inputs() for _ in range(8)]
    fast = tensmith.compile(model, data[0], precision="int8", calibration=data)
    assert {"nms", "roi_align", "matmul_int8"} <= {step.name for step in fast.plan}
    (kept, result), (boxes, expected) = fast(*data[0]), model(*data[0])
    assert torch.equal(kept, boxes)
    assert (result - expected).norm() < 0.05 * expected.norm()


def test_a_profile_names_the_kernels(tmp_path):
    model, inputs = Detector().eval(), detector_inputs()
    fast = tensmith.compile(model, inputs)
    profiler.start(str(tmp_path / "detector"))
    fast(*inputs)
    profiler.finalize()
    text = (tmp_path / "detector.hatchet").read_text()
    assert "nms#" in text and "roi_align#" in text


def test_a_detector_as_c(tmp_path):
    model, inputs = Detector().eval(), detector_inputs()
    fast = tensmith.compile(lambda *x: model(*x)[1].sum(0), inputs)
    fast.export(tmp_path / "model.c", test_vector=inputs)
    result, _ = run_vector(tmp_path / "model.c")
    torch.testing.assert_close(torch.tensor(result), model(*inputs)[1].sum(0))


def test_under_torch_compile():
    model, inputs = Detector().eval(), detector_inputs()
    with torch.no_grad():
        torch.testing.assert_close(
            torch.compile(model, backend="tensmith")(*inputs), model(*inputs)
        )


def test_other_devices_refuse_by_name():
    inputs = torch.randn(1, 4, 8, 8), F.pad(boxes(3), (1, 0))
    with pytest.raises(TensmithError, match=r"torchvision.roi_align.*only for CPUs"):
        tensmith.compile(ops.RoIAlign(2, 1, 2), inputs, target="cuda")
    with pytest.raises(TensmithError, match=r"torchvision.nms"):
        tensmith.compile(lambda *x: ops.nms(*x, 0.5), (boxes(3), scores(3)), target="cuda")
