"""The cases of `benchmarks.growth`, by family. torchvision's are there where it is installed."""

import importlib.util
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fft, linalg, nn, rand, randint, randn, special

SCALE = 10


class Case(NamedTuple):
    model: Callable[..., Any]
    inputs: Callable[[int], Sequence[Tensor] | Tensor]  # at a scale of 1 or of `SCALE`
    job: float = SCALE  # how much more work the larger one is
    draws: bool = False  # so its results are not eager's


def rows(n):
    return randn(128 * n, 768)


def row(n):
    return randn(100_000 * n)


def logits(n):
    return randn(50_000 * n)


def image(channels, side):
    return lambda n: randn(1, channels, side * n, side)


def volume(n):
    return randn(1, 16, 8 * n, 28, 28)


def signal(channels, length):
    return lambda n: randn(1, channels, length * n)


def beside(*makers):
    return lambda n: [make(n) for make in makers]


def picks(limit, count, *trailing):
    return lambda n: randint(limit, (count * n, *trailing))


def fixed(*shape):
    return lambda n: randn(shape)


def filled(write, axis=0):
    """An unrolled recurrence, which `write` stores step by step."""

    def model(x):
        y, h = torch.zeros_like(x), torch.zeros_like(x.select(axis, 0))
        for i in range(x.shape[axis]):
            h = torch.tanh(h + x.select(axis, i))
            write(y, i, h)
        return y

    return model


def steps(n):
    return randn(20 * n, 8, 256)


def write_row(y, i, h):
    y[i] = h


def write_column(y, i, h):
    y[:, i] = h


def write_after_reading(y, i, h):
    y[i] = h + y[i - 1]


def write_by_index(y, i, h):
    y[torch.tensor([i])] = h


def assign_masked(x):
    y = x.clone()
    y[y > 0] = 0
    return y


def shares(n):
    return rand(100_000 * n)


def byte_image(n):
    return randint(256, (1, 3, 240 * n, 640), dtype=torch.uint8)


def positive_definite(*shape):
    x = randn(*shape, shape[-1])
    return x @ x.mT / shape[-1] + 0.25 * torch.eye(shape[-1])


def on_matrices(name, function):
    return {
        f"{name}, many of 3 x 3": Case(function, lambda n: positive_definite(400 * n, 3)),
        f"{name}, one of 24 x 24": Case(function, lambda n: positive_definite(24 * n), SCALE**3),
    }


def bag(mode):
    return Case(
        nn.EmbeddingBag(100_000, 64, mode=mode),
        beside(picks(100_000, 4000), lambda n: torch.arange(200 * n) * 20),
    )


def boxes(count):
    corners = rand(count, 2) * 600
    return torch.cat([corners, corners + rand(count, 2) * 200 + 8], 1)


def detections(n):
    return boxes(500 * n), torch.randperm(500 * n).float(), randint(80, (500 * n,))


FAMILIES: dict[str, dict[str, Case]] = {
    "elementwise": {
        "add": Case(torch.add, beside(rows, rows)),
        "broadcast, 3 wide": Case(torch.mul, beside(lambda n: randn(30_000 * n, 3), fixed(3))),
        "where": Case(lambda x, y: torch.where(x > y, x, 0), beside(rows, rows)),
        "remainder": Case(lambda x: x % 0.7, rows),
        "integer division": Case(lambda x: x // 7, picks(1000, 100_000)),
    },
    "transcendental": {
        "exp": Case(torch.exp, rows),
        "log": Case(torch.log, lambda n: rand(128 * n, 768)),
        "gelu": Case(F.gelu, rows),
        "softplus": Case(F.softplus, rows),
        "sin": Case(torch.sin, rows),
        "tan": Case(torch.tan, rows),
        "atan2": Case(torch.atan2, beside(rows, rows)),
        "power": Case(lambda x: x**1.7, lambda n: rand(128 * n, 768)),
    },
    "casts": {
        "to float16": Case(Tensor.half, rows),
        "from bfloat16": Case(Tensor.float, lambda n: rows(n).bfloat16()),
        "from bytes": Case(Tensor.float, lambda n: picks(256, 150_000)(n).byte()),
        "to int64": Case(Tensor.long, rows),
        "to bool": Case(Tensor.bool, rows),
    },
    "reductions": {
        "sum, last axis": Case(lambda x: x.sum(-1), rows),
        "sum, first axis": Case(lambda x: x.sum(0), rows),
        "sum, middle axis": Case(lambda x: x.sum(1), lambda n: randn(8, 64 * n, 200)),
        "sum, short rows": Case(lambda x: x.sum(-1), lambda n: randn(30_000 * n, 3)),
        "sum, few columns": Case(lambda x: x.sum(0), lambda n: randn(30_000 * n, 3)),
        "sum, whole": Case(torch.sum, rows),
        "amax, first axis": Case(lambda x: x.amax(0), rows),
        "amax, whole": Case(torch.amax, rows),
        "variance": Case(lambda x: x.var(-1), rows),
        "any": Case(torch.any, lambda n: rows(n) > 9),
        "logsumexp": Case(lambda x: x.logsumexp(-1), rows),
    },
    "argmax": {
        "last axis": Case(lambda x: x.argmax(-1), rows),
        "channels": Case(lambda x: x.argmax(1), image(21, 64)),
        "whole": Case(torch.argmax, row),
    },
    "scans": {
        "cumsum, last axis": Case(lambda x: x.cumsum(-1), rows),
        "cumsum, first axis": Case(lambda x: x.cumsum(0), rows),
        "cumsum, one row": Case(lambda x: x.cumsum(0), picks(2, 100_000)),
        "logcumsumexp": Case(lambda x: x.logcumsumexp(-1), rows),
        "cummax": Case(lambda x: x.cummax(-1), rows),
    },
    "norms": {
        "softmax": Case(lambda x: x.softmax(-1), rows),
        "softmax, one row": Case(lambda x: x.softmax(-1), logits),
        "softmax, channels": Case(lambda x: x.softmax(1), image(21, 64)),
        "softmax, first axis": Case(lambda x: x.softmax(0), rows),
        "log_softmax": Case(lambda x: x.log_softmax(-1), rows),
        "layer norm": Case(nn.LayerNorm(768), rows),
        "group norm": Case(nn.GroupNorm(8, 64), image(64, 32)),
        "instance norm": Case(nn.InstanceNorm2d(64), image(64, 32)),
        "local response": Case(nn.LocalResponseNorm(5), image(64, 32)),
    },
    "sorting": {
        "sort, one row": Case(lambda x: x.sort().values, logits),
        "sort, rows": Case(torch.sort, lambda n: randn(32 * n, 768)),
        "sort, short rows": Case(torch.sort, lambda n: randn(2000 * n, 8)),
        "sort, integers": Case(partial(torch.sort, stable=True), picks(1000, 50_000)),
        "topk(50)": Case(lambda x: x.topk(50), logits),
        "topk(50), rising": Case(lambda x: x.topk(50), lambda n: torch.arange(50_000.0 * n)),
        "topk(2 of 8)": Case(lambda x: x.topk(2), lambda n: randn(2000 * n, 8)),
        "topk(5 of 1000)": Case(lambda x: x.topk(5), lambda n: randn(32 * n, 1000)),
        "topk(a tenth)": Case(lambda x: x.topk(len(x) // 10).values, logits),
        "kthvalue": Case(lambda x: x.kthvalue(len(x) // 3).values, logits),
        "median": Case(torch.median, logits),
        "median of 9": Case(lambda x: x.median(-1), lambda n: randn(4000 * n, 9)),
    },
    "gathers": {
        "embedding": Case(nn.Embedding(30_000, 384), picks(30_000, 128)),
        **{f"embedding_bag, {mode}": bag(mode) for mode in ("sum", "max")},
        "index_select, columns": Case(
            lambda x, i: x.index_select(1, i), beside(rows, lambda n: randint(768, (256,)))
        ),
        "gather": Case(lambda x, i: x.gather(1, i), beside(rows, picks(768, 128, 768))),
        "index, elements": Case(lambda x, i: x[i], beside(fixed(5000), picks(5000, 100_000))),
    },
    "scatters": {
        "scatter": Case(lambda x, i: x.scatter(1, i, 1.0), beside(rows, picks(768, 128, 64))),
        "scatter_add": Case(
            lambda x, i, y: x.scatter_add(0, i[:, None].expand_as(y), y),
            beside(fixed(500, 768), picks(500, 128), rows),
        ),
        "index_add, rows": Case(
            lambda x, i, y: x.index_add(0, i, y), beside(fixed(500, 768), picks(500, 128), rows)
        ),
        "index_add, columns": Case(
            lambda x, i, y: x.index_add(1, i, y), beside(rows, lambda n: randint(768, (768,)), rows)
        ),
        "index_put, elements": Case(
            lambda x, i, y: x.index_put([i], y, True),
            beside(fixed(5000), picks(5000, 100_000), row),
        ),
    },
    "assignments": {
        "y[i] = h": Case(filled(write_row), steps),
        "y[:, i] = h": Case(filled(write_column, 1), lambda n: randn(8, 20 * n, 256)),
        "y[i] = h + y[i - 1]": Case(filled(write_after_reading), steps),
        "y[index] = h": Case(filled(write_by_index), steps),
    },
    "masks": {
        "x[mask]": Case(lambda x: x[x > 0], row),
        "x[mask], rows": Case(lambda x: x[x[:, 0] > 0], rows),
        "x[mask] = 0": Case(assign_masked, row),
        "nonzero, sparse": Case(torch.nonzero, lambda n: rows(n) > 3),
        "masked_scatter": Case(lambda x: x.masked_scatter(x > 0, x), rows),
    },
    "searching": {
        "searchsorted": Case(torch.searchsorted, lambda n: [randn(1000).sort()[0], logits(n)]),
        "isin": Case(torch.isin, beside(picks(100_000, 2000), picks(100_000, 200))),
    },
    "copies": {
        "cat": Case(lambda x, y: torch.cat([x, y], 1), beside(rows, rows)),
        "stack, last axis": Case(lambda x, y: torch.stack([x, y], -1), beside(rows, rows)),
        "pad": Case(lambda x: F.pad(x, (1, 1, 1, 1)), image(32, 56)),
        "pad, reflecting": Case(nn.ReflectionPad2d(3), image(32, 56)),
        "flip": Case(lambda x: x.flip(-1), rows),
        "roll": Case(lambda x: x.roll((3, 3), (0, 1)), rows),
        "repeat": Case(lambda x: x.repeat(2, 2), rows),
        "transpose": Case(lambda x: x.T.contiguous(), lambda n: randn(128 * n, 1024)),
        "to channels last": Case(lambda x: x.permute(0, 2, 3, 1).contiguous(), image(64, 48)),
        "triu": Case(torch.triu, rows),
    },
    "pools": {
        "max": Case(nn.MaxPool2d(3, 2, 1), image(64, 56)),
        "max, 13 wide": Case(nn.MaxPool2d(13, 1, 6), image(64, 20)),
        "max, with indices": Case(nn.MaxPool2d(2, return_indices=True), image(64, 56)),
        "max, 1-D": Case(nn.MaxPool1d(4), signal(64, 2000)),
        "max, 3-D": Case(nn.MaxPool3d(2), volume),
        "average": Case(nn.AvgPool2d(2), image(64, 56)),
        "average, overhanging": Case(
            nn.AvgPool2d(1280, ceil_mode=True), lambda n: randn(n, 1280, 7, 7)
        ),
        "max, overhanging": Case(nn.MaxPool2d(101, 1, 50), lambda n: randn(n, 64, 7, 7)),
        "adaptive average, to 1": Case(nn.AdaptiveAvgPool2d(1), image(1280, 7)),
        "adaptive average, to 6": Case(nn.AdaptiveAvgPool2d(6), image(256, 13)),
        "adaptive max, to 7": Case(nn.AdaptiveMaxPool2d(7), image(256, 20)),
    },
    "resizing": {
        "nearest": Case(nn.Upsample(scale_factor=2), image(64, 28)),
        "bilinear": Case(nn.Upsample(scale_factor=2, mode="bilinear"), image(64, 28)),
        "bicubic": Case(nn.Upsample(scale_factor=2, mode="bicubic"), image(3, 112)),
        "antialiased": Case(
            partial(F.interpolate, scale_factor=0.4, mode="bilinear", antialias=True), image(3, 224)
        ),
        "bytes": Case(partial(F.interpolate, scale_factor=1.6, mode="bilinear"), byte_image),
        "bytes, antialiased": Case(
            partial(F.interpolate, scale_factor=0.3, mode="bilinear", antialias=True), byte_image
        ),
        "grid_sample, 3-D": Case(
            partial(F.grid_sample, align_corners=False),
            beside(fixed(1, 4, 32, 32, 32), lambda n: rand(1, 8 * n, 32, 32, 3) * 2 - 1),
        ),
        "grid_sample": Case(
            partial(F.grid_sample, align_corners=False),
            beside(fixed(1, 32, 56, 56), lambda n: rand(1, 56 * n, 56, 2) * 2 - 1),
        ),
    },
    "patches": {
        "unfold": Case(nn.Unfold(3, padding=1), image(16, 32)),
        "fold": Case(nn.Fold(32, 3, padding=1), lambda n: randn(n, 144, 1024)),
        "pixel shuffle": Case(nn.PixelShuffle(2), image(64, 48)),
        "pixel unshuffle": Case(nn.PixelUnshuffle(2), image(16, 96)),
    },
    "matmul": {
        "linear": Case(nn.Linear(768, 768), rows),
        "two inputs": Case(torch.mm, beside(rows, fixed(768, 256))),
        "thin": Case(torch.mm, beside(rows, fixed(768, 2))),
        "deep": Case(lambda x: x @ x.T, lambda n: randn(8, 20_000 * n)),
        "matrix by vector": Case(torch.mv, beside(rows, fixed(768))),
        "vector by matrix": Case(torch.matmul, lambda n: [randn(128 * n), rows(n)]),
        "vector by transpose": Case(lambda q, x: q @ x.T, beside(fixed(1, 768), rows)),
        "dot": Case(torch.dot, beside(row, row)),
        "batched": Case(torch.bmm, lambda n: randn(2, 12 * n, 64, 64).unbind()),
        "batched, 3 x 3": Case(torch.bmm, lambda n: randn(2, 4000 * n, 3, 3).unbind()),
    },
    "convolutions": {
        "3 x 3": Case(nn.Conv2d(64, 64, 3, padding=1), image(64, 28)),
        "1-D": Case(nn.Conv1d(80, 128, 3, padding=1), signal(80, 300)),
        "1-D, one channel": Case(nn.Conv1d(1, 1, 101), signal(1, 16_000)),
        "3-D": Case(nn.Conv3d(16, 16, 3, padding=1), volume),
        "to one channel": Case(nn.Conv2d(32, 1, 3, padding=1), image(32, 56)),
        "transposed": Case(nn.ConvTranspose2d(64, 32, 4, 2, 1), image(64, 28)),
        "transposed, 1-D": Case(nn.ConvTranspose1d(128, 64, 16, 8, 4), signal(128, 100)),
        "transposed, depthwise": Case(nn.ConvTranspose2d(64, 64, 4, 2, 1, 0, 64), image(64, 28)),
        "dilated": Case(nn.Conv2d(64, 64, 3, 1, 4, 4), image(64, 28)),
        "dilated past the image": Case(
            nn.Conv2d(256, 64, 3, 1, 36, 36), lambda n: randn(n, 256, 14, 14)
        ),
        "overhanging": Case(nn.Conv1d(32, 32, 1025, padding=512), lambda n: randn(n, 32, 50)),
        "grouped": Case(nn.Conv2d(128, 128, 3, padding=1, groups=32), image(128, 28)),
        "depthwise": Case(nn.Conv2d(96, 96, 7, padding=3, groups=96), image(96, 28)),
    },
    "attention": {
        "self": Case(F.scaled_dot_product_attention, lambda n: [*randn(3, 1, 4, 64 * n, 64)], 100),
        "causal": Case(
            partial(F.scaled_dot_product_attention, is_causal=True),
            lambda n: [*randn(3, 1, 4, 128 * n, 64)],
            100,
        ),
        "one query": Case(
            F.scaled_dot_product_attention,
            lambda n: [randn(1, 12, 1, 64), *randn(2, 1, 12, 200 * n, 64)],
        ),
    },
    "recurrent": {
        "LSTM": Case(nn.LSTM(128, 128), lambda n: randn(30 * n, 1, 128)),
        "GRU, both ways": Case(nn.GRU(64, 64, bidirectional=True), lambda n: randn(30 * n, 8, 64)),
    },
    "distances": {
        "cdist": Case(torch.cdist, lambda n: [randn(200 * n, 64), randn(200, 64)]),
        "cdist, Manhattan": Case(
            partial(torch.cdist, p=1), lambda n: [randn(200 * n, 3), randn(200, 3)]
        ),
        "cosine similarity": Case(F.cosine_similarity, beside(rows, rows)),
    },
    "losses": {
        "one_hot": Case(partial(F.one_hot, num_classes=1000), picks(1000, 128)),
        "cross entropy": Case(F.cross_entropy, beside(rows, picks(768, 128))),
        "nll": Case(F.nll_loss, beside(rows, picks(768, 128))),
        "binary cross entropy": Case(F.binary_cross_entropy_with_logits, beside(rows, rows)),
        "squared error": Case(F.mse_loss, beside(rows, rows)),
    },
    "counting": {
        "unique": Case(torch.unique, picks(5000, 50_000)),
        "bincount": Case(torch.bincount, picks(1000, 50_000)),
        "repeat_interleave": Case(torch.repeat_interleave, picks(8, 10_000)),
        "histc": Case(torch.histc, shares),
        "mode": Case(lambda x: x.mode().values, picks(9, 50, 512)),
    },
    "special": {
        **{
            name: Case(getattr(special, name), shares)
            for name in ("erfc", "erfcx", "erfinv", "log_ndtr", "gammaln", "digamma", "i0")
        },
        "igamma": Case(lambda a, x: torch.igamma(a * 20, x * 20), beside(shares, shares)),
    },
    "fourier": {
        "rfft, rows of 400": Case(lambda x: fft.rfft(x).abs(), lambda n: randn(300 * n, 400)),
        "rfft, one row": Case(lambda x: fft.rfft(x).abs(), lambda n: randn(48_000 * n)),
        "rfft, a prime": Case(lambda x: fft.rfft(x).abs(), lambda n: randn(100 * n, 397)),
    },
    "random": {
        "rand": Case(torch.rand_like, row, draws=True),
        "randn": Case(torch.randn_like, row, draws=True),
        "randint": Case(lambda x: torch.randint_like(x, 1000), picks(2, 100_000), draws=True),
        "bernoulli": Case(torch.bernoulli, shares, draws=True),
        "multinomial": Case(lambda x: x.softmax(0).multinomial(1), logits, draws=True),
        "randperm": Case(lambda x: x[torch.randperm(len(x))], logits, draws=True),
    },
    # Vectors are defined only up to their signs.
    "linalg": {
        **on_matrices("inv", linalg.inv),
        **on_matrices("solve", lambda x: linalg.solve(x, x[..., :1] + 1)),
        **on_matrices("slogdet", linalg.slogdet),
        **on_matrices("cholesky", linalg.cholesky),
        **on_matrices("qr", linalg.qr),
        **on_matrices("eigh", lambda x: (y := linalg.eigh(x))[1].square() @ y[0][..., None]),
        **on_matrices("svd", lambda x: (y := linalg.svd(x)).U @ y.Vh),
        **on_matrices("matrix_exp", linalg.matrix_exp),
    },
}

if importlib.util.find_spec("torchvision"):
    from torchvision import ops

    FAMILIES["boxes"] = {
        "nms": Case(partial(ops.nms, iou_threshold=0.5), lambda n: detections(n)[:2], SCALE**2),
        "batched_nms": Case(partial(ops.batched_nms, iou_threshold=0.5), detections, SCALE**2),
        "roi_align": Case(
            ops.RoIAlign(7, 0.125, 2),
            beside(fixed(1, 256, 100, 100), lambda n: F.pad(boxes(30 * n), (1, 0))),
        ),
        "deform_conv2d": Case(
            ops.DeformConv2d(64, 64, 3, padding=1), beside(image(64, 28), image(18, 28))
        ),
    }
