"""Runs the whole table, and rewrites the known gaps and docs/operators.md: `make operators`."""

import functools
import json
import os
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from onnx_files import nodes

from opinfo import harness

SAMPLES = 10
GAPS = Path(__file__).with_name("gaps.json")
PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
REFUSED_IN_OTHER_TYPES = (
    "only images of uint8 are interpolated",
    "has no samples",
    "complex32",
    "aten.gcd",
    "aten.lcm",
)

_KINDS = {
    "Training": ("as in training", "backward"),
    "Python values that depend on the data, and others that cannot be traced": ("trac", "Python"),
    "Sparse tensors, and views of memory outside a tensor": ("sparse", "as_strided", "memory"),
    "No samples for the CPU": ("no samples",),
    "No kernel: Bessel functions, orthogonal polynomials and others": ("",),
}

_HEAD = """\
# Operators

<!-- `make operators` writes this page from gaps.json in tests/opinfo and tests/onnx_files. -->

Every Core ATen operator for inference is compiled, and PyTorch's decompositions lead most others
to those. What is not compiled is refused by name, or left to PyTorch by `fallback=True`.

Among what is compiled are:

- `torch.cond`, `torch.while_loop`, and `nn.LSTM`, `nn.GRU` and `nn.RNN`, packed or not, as native
  loops and branches.
- All of `torch.fft`, `stft` and `istft`, at any length, in O(n log n).
- On a CPU: inverses, solutions, determinants, least squares, Cholesky, LU, QR, `eigh` and SVD.
  Of complex matrices: `inv`, `solve`, `cholesky` and `eigvalsh`.
- The error, gamma and normal families of `torch.special`, `zeta`, `i0` and `i1`.
- torchvision's `nms`, `batched_nms`, `roi_align` and `deform_conv2d`.
- [Sizes from the data](api.md#sizes-from-the-data) and [random numbers](api.md#random-numbers).

The types are bool, uint8, int8 to int64, float16, bfloat16, float32, float64, complex64,
complex128, and FP8 as e4m3fn, e5m2, e4m3fnuz and e5m2fnuz. Floats narrower than float32 are
computed in it, so they escape the roundings and overflows that a few of PyTorch's kernels have on
the way. A scalar beside a 16-bit tensor is rounded first where eager rounds it: in `x + 0.1`, but
not in `x * 0.1`.

`nn.TransformerEncoder`, its layers and `nn.MultiheadAttention` give the results of eager's fast
paths, which it takes under `torch.no_grad()`. So an encoder gives zeros where eager drops padding.

## Where results may differ from eager

- Sums are taken in another order, and exp, log and the like are our own, within 8 units in the
  last place. Attention takes a weight below 1e-38 for zero.
- A layer, group or instance norm of a constant row is exactly 0. `var` and `std` work in float64.
  Other sums of squares overflow where eager's do. A norm then gives zeros, and eager zeros or NaN.
- With `is_causal`, a NaN in a hidden key spoils the rows that it spoils in eager. One in a hidden
  value may make more rows NaN than in eager, which spoils those of its block of 512 keys.
- Among equal elements, `topk`, `kthvalue`, `median` and an unstable `sort` give the first position.
- Of two writes to one place by a scatter, the later wins.
- Eigenvectors and singular vectors may have other signs, and another basis for a repeated value.
- Where a lack of rank leaves the residuals of eager's `lstsq` empty, ours are NaN.
- A NaN may have other bits, which only a view as an integer type shows.
- `empty` gives zeros. A float that an integer type cannot hold converts as the CPU does it.

## Limits

- Of integers, only images of uint8 are interpolated. Others are resized to the nearest pixel.
- `gcd` and `lcm` have no kernel.
- `as_strided` needs static sizes and contiguous inputs, and must stay inside its operand.
- The sine or cosine of a float64 over 8e28 fails the call.

## PyTorch's OpInfo table

Of its {total} entries for float32 in PyTorch {version}, **{native}** are compiled on all of
{samples} seeded samples, or on all that they have. None of those samples gives a wrong result. In
these entries, some or all are refused:
"""


@functools.cache
def known_gaps():
    return json.loads(GAPS.read_text())


def page(gaps):
    groups = defaultdict(list)
    for name, reasons in sorted(gaps.items()):
        text = " ".join([name, *reasons])
        groups[next(k for k, words in _KINDS.items() if any(w in text for w in words))].append(name)
    total = len(harness.names_for(torch.float32))
    version = torch.__version__.partition("+")[0]
    head = _HEAD.format(total=total, native=total - len(gaps), samples=SAMPLES, version=version)
    rows = [f"| {kind} | {', '.join(f'`{name}`' for name in groups[kind])} |" for kind in _KINDS]
    return "\n".join(
        [head, "| Why | Entries |", "|---|---|", *rows, nodes.table(nodes.known_gaps())]
    )


def _refusals(name):
    return sorted(harness.check_entry(name, torch.float32, SAMPLES))


def main():
    os.environ["TENSMITH_THREADS"] = "1"
    names = harness.names_for(torch.float32)
    with ProcessPoolExecutor(initializer=torch.set_num_threads, initargs=(1,)) as pool:
        found = zip(names, pool.map(_refusals, names), strict=True)
        gaps = {name: reasons for name, reasons in sorted(found) if reasons}
    rows = (f"{json.dumps(name)}: {json.dumps(reasons)}" for name, reasons in gaps.items())
    GAPS.write_text("{\n" + ",\n".join(rows) + "\n}\n")
    PAGE.write_text(page(gaps))


if __name__ == "__main__":
    main()
