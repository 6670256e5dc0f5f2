"""Times the operators of vision and recommendation models, and special functions, beside eager.

    python -m benchmarks.vision [WORD ...]

It measures CPU time, with one thread. torchvision's operators need `make .venv-vision/ready`, and
the Python of that environment.
"""

import importlib.util
import sys
import time
from functools import partial

import torch
import torch.nn.functional as F
from torch import special
from torch.export import Dim

import tensmith


def boxes(count, side=800):
    corners = torch.rand(count, 2) * side * 0.75
    return torch.cat([corners, corners + torch.rand(count, 2) * side / 4 + 8], 1)


def torchvision_cases():
    from torchvision import ops

    for count in (1000, 10_000):
        inputs = boxes(count), torch.rand(count), torch.randint(80, (count,))
        yield f"nms {count}", partial(ops.nms, iou_threshold=0.5), inputs[:2]
        yield f"batched_nms {count}", partial(ops.batched_nms, iou_threshold=0.5), inputs
    for samples in (2, -1):
        align = partial(ops.roi_align, output_size=7, spatial_scale=0.125, sampling_ratio=samples)
        inputs = torch.randn(1, 256, 100, 100), F.pad(boxes(300), (1, 0))
        yield f"roi_align, ratio {samples}", align, inputs
    weights = torch.randn(64, 64, 3, 3)
    inputs = torch.randn(1, 64, 56, 56), torch.randn(1, 18, 56, 56), torch.rand(1, 9, 56, 56)
    yield (
        "deform_conv2d",
        lambda x, d, m: ops.deform_conv2d(x, d, weights, None, 1, 1, 1, m),
        inputs,
    )


def resize_cases():
    for old, new in (((1080, 1920), (224, 224)), ((480, 640), (800, 1066))):
        image = torch.randint(256, (1, 3, *old), dtype=torch.uint8)
        for x, antialias in ((image, True), (image, False), (image.float(), True)):
            resize = partial(F.interpolate, size=new, mode="bilinear", antialias=antialias)
            name = f"resize {x.dtype} {old[0]} to {new[0]}{', antialiased' * antialias}"
            yield name, resize, (x,)
            yield f"{name}, dynamic", resize, (x,), ([{2: Dim("h", min=2), 3: Dim("w", min=2)}],)


def cases():
    if importlib.util.find_spec("torchvision"):
        yield from torchvision_cases()
    yield from resize_cases()
    for shape in ((1, 3, 256, 256), (1, 64, 64, 64), (1, 1, 64, 64, 64), (1, 16, 32, 32, 32)):
        count = len(shape) - 2
        grid = F.affine_grid(torch.eye(count, count + 1)[None] + 0.1, shape, False)
        sample = partial(F.grid_sample, align_corners=False)
        yield f"grid_sample {list(shape)}", sample, (torch.randn(shape), grid)
    table, index = torch.randn(100_000, 64), torch.randint(100_000, (40_960,))
    for mode in ("sum", "mean", "max"):
        bag = partial(F.embedding_bag, weight=table, mode=mode)
        yield (
            f"embedding_bag {mode}",
            lambda i, at, f=bag: f(i, offsets=at),
            (index, torch.arange(2048) * 20),
        )
    x = torch.rand(1 << 18)
    for name in ("erfc", "erfcx", "erfinv", "ndtri", "log_ndtr", "gammaln", "digamma", "i0", "i1e"):
        yield name, getattr(special, name), (x,)
    yield "polygamma", partial(special.polygamma, 1), (x,)
    yield "zeta", special.zeta, (x + 1, x)
    yield "igamma", torch.igamma, (x * 20, x.flip(0) * 20)
    yield "logcumsumexp", partial(torch.logcumsumexp, dim=1), (x.view(512, 512),)
    yield "histc", torch.histc, (x,)
    yield "histogram", torch.histogram, (x,)
    yield "mode", torch.mode, ((x * 9).long().view(512, 512),)


def milliseconds(function, inputs):
    times = []
    for _ in range(7):
        start = time.process_time()
        function(inputs)
        times.append(time.process_time() - start)
    return 1000 * min(times)


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    print(f"{'':56}{'eager':>9}{'ours':>9}  ms")
    for name, function, inputs, *axes in cases():
        if not sys.argv[1:] or any(word in name for word in sys.argv[1:]):

            def model(tensors, function=function):
                return function(*tensors)

            inputs = list(inputs)
            fast = tensmith.compile(model, (inputs,), dynamic_shapes=[*axes, None][0], threads=1)
            eager, ours = (milliseconds(f, inputs) for f in (model, fast))
            print(f"{name:56}{eager:9.2f}{ours:9.2f}", flush=True)


if __name__ == "__main__":
    main()
