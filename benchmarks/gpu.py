"""Batch-1 latency of the five models on a GPU, beside eager and torch.compile's CUDA graphs."""

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

import tensmith
from tensmith.cli.timing import median_seconds
from tensmith.frontends.torch.calling.comparison import is_degenerate, peak_error

Model = Callable[..., Tensor]

ENGINES: dict[str, Callable[[nn.Module], Model]] = {
    "eager": lambda module: module,
    "reduce-overhead": partial(torch.compile, mode="reduce-overhead"),
    "tensmith": tensmith.compile,
}
# A result further than this from eager's is wrong. In float32, cuDNN uses TF32 by default.
TOLERANCES = {"float32": 1e-2, "float16": 5e-2, "bfloat16": 3e-1}
_WARM_UP_CALLS = 5  # torch.compile records its graph on the third


def finished(model: Model, inputs: Sequence[Tensor]) -> Tensor:
    result = model(*inputs)
    torch.cuda.synchronize()
    return result


@torch.no_grad()
def compare(
    module: nn.Module, example: Sequence[Tensor], unseen: Sequence[Tensor], tolerance: float
) -> bool:
    """Prints a line for each engine, and tells whether all gave eager's result."""
    reference = module(*unseen)
    if is_degenerate(reference):
        sys.exit("Eager's result is all zeros, infinities or NaNs, so it could check nothing.")
    calls, notes, errors = [], [], []
    for prepare in ENGINES.values():
        start, model = time.perf_counter(), prepare(module)
        for _ in range(_WARM_UP_CALLS):
            finished(model, example)
        ready = time.perf_counter() - start
        errors.append(peak_error(finished(model, unseen), reference))
        notes.append(f"error {errors[-1]:.1e}, ready in {ready:.1f} s")
        calls.append(partial(finished, model, example))
    for name, seconds, error, note in zip(
        ENGINES, median_seconds(calls), errors, notes, strict=True
    ):
        latency = f"{1e3 * seconds:8.3f} ms" if error <= tolerance else "      wrong"
        print(f"  {name:16}{latency}   {note}")
    return all(error <= tolerance for error in errors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="by default, all five")
    parser.add_argument("--dtype", choices=list(TOLERANCES), default="float32")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit(f"PyTorch {torch.__version__} sees no GPU here, so there is nothing to measure.")

    from benchmarks import models

    if unknown := [name for name in arguments.models if name not in models.MODELS]:
        parser.error(f"there is no model {unknown[0]}; there are {', '.join(models.MODELS)}")
    dtype, verdicts = getattr(torch, arguments.dtype), []
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, {arguments.dtype}")
    for name in arguments.models or models.MODELS:
        workload = models.load(name)
        example, unseen = (
            [x.to("cuda", dtype if x.is_floating_point() else x.dtype) for x in inputs]
            for inputs in (workload.example, workload.unseen)
        )
        print(name)
        torch.compiler.reset()
        module = workload.module.to("cuda", dtype)
        verdicts.append(compare(module, example, unseen, TOLERANCES[arguments.dtype]))
    if not all(verdicts):
        sys.exit("Some results differ from eager's.")


if __name__ == "__main__":
    main()
