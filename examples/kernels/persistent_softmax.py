"""Softmax by a few programs for each core, each of which loops over its share of the rows."""

import torch

import tensmith
import tensmith.language as tl


def describe_softmax(grid, metadata, arguments):
    """What the profiler shows for a launch."""
    scores = arguments["scores"]
    return {"name": f"softmax {list(scores.shape)}", "bytes": 2 * scores.nbytes}


@tensmith.heuristics({"BLOCK": lambda arguments: tensmith.next_power_of_2(arguments["width"])})
@tensmith.jit(launch_metadata=describe_softmax)
def persistent_softmax_kernel(scores, weights, height, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    for row in tl.range(tl.program_id(0), height, tl.num_programs(0), num_stages=2):
        places = tl.cast(row, tl.int64) * width + columns
        values = tl.load(scores + places, mask=inside, other=float("-inf"))
        tl.store(weights + places, tl.softmax(values.to(tl.float32)), mask=inside)


def persistent_softmax(scores: torch.Tensor) -> torch.Tensor:
    scores = scores.contiguous()
    weights, width = torch.empty_like(scores), scores.shape[-1]
    height = scores.numel() // width
    properties = tensmith.runtime.driver.active.utils.get_device_properties(0)
    grid = (4 * properties["multiprocessor_count"],)
    persistent_softmax_kernel[grid](scores, weights, height, width, num_warps=8)
    return weights


if __name__ == "__main__":
    x = torch.randn(300, 777)
    torch.testing.assert_close(persistent_softmax(x), x.softmax(-1))
    print("persistent_softmax agrees with PyTorch")
