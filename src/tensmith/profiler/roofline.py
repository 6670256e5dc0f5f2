"""Measures this machine's roofline, its peak flops and bandwidths, with microbenchmarks."""

import operator
import os
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from tensmith.core.dtypes import BFLOAT16, FLOAT32, FLOAT64, INT8, INT32
from tensmith.core.machine import Machine
from tensmith.core.symbolic import Size
from tensmith.core.trees import Tree
from tensmith.graph import ops
from tensmith.kernel import ir
from tensmith.kernel.builder import KernelBuilder
from tensmith.library.arithmetic import Arithmetic
from tensmith.runtime.executable import Executable
from tensmith.runtime.manifest import Signature, Step, TensorSpec
from tensmith.runtime.memory import aligned_bytes
from tensmith.targets.cpu.isa import native_isa
from tensmith.targets.cpu.pipeline import load_procedure

_ITERATIONS = 100_000  # of a loop of multiply-adds: under a millisecond
_SMALLEST_READ, _LARGEST_READ = 16 << 10, 256 << 20  # bytes, for a thread and for all
_LEAST_TRAFFIC = 16 << 20
_SECONDS, _FEWEST_TRIALS = 0.3, 3


@dataclass(frozen=True)
class Roofline:
    flops: Mapping[int, float]  # per second, by the width of the numbers in bits
    bandwidths: Mapping[int, float]  # bytes per second, by the size of what is read again and again

    def bandwidth(self, size: float) -> float:
        """The bandwidth for a working set: that of the nearest smaller size that was measured."""
        return self.bandwidths[
            max((n for n in self.bandwidths if n <= size), default=min(self.bandwidths))
        ]


def measure_roofline(widths: Collection[int], threads: int) -> Roofline:
    isa = native_isa()
    machine = isa.machine(threads)
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    sizes = [threads * _SMALLEST_READ]
    while 2 * sizes[-1] <= min(_LARGEST_READ, memory // 16):
        sizes.append(2 * sizes[-1])
    data = ir.Buffer(INT32, sizes[-1] // 4)
    sink = ir.Buffer(FLOAT64, threads * machine.lanes)
    loops = [_multiply_adds(machine, bits, data, sink) for bits in widths]
    loops += [_reads(machine, size, data, sink) for size in sizes]
    executable = _executable([kernel for kernel, _ in loops], data, sink, threads)

    array = aligned_bytes(sizes[-1]).view(INT32)
    array[:] = 1 << 29  # Its pages must be real, and as a float this is small but normal.
    trials, end = list[list[float]](), time.perf_counter() + _SECONDS
    while len(trials) < _FEWEST_TRIALS or time.perf_counter() < end:
        trials.append(executable.time_steps([array]))
    best = np.min(trials, 0).tolist()
    rates = [amount / seconds for (_, amount), seconds in zip(loops, best, strict=True)]
    # Noise may make a smaller size seem slower than a larger one.
    bandwidths = np.maximum.accumulate(rates[: -len(sizes) - 1 : -1])[::-1].tolist()
    return Roofline(
        dict(zip(widths, rates, strict=False)), dict(zip(sizes, bandwidths, strict=True))
    )


def _multiply_adds(
    machine: Machine, bits: int, data: ir.Buffer, sink: ir.Buffer
) -> tuple[ir.Kernel, int]:
    """A kernel, and its flops."""
    arithmetic = Arithmetic(FLOAT64 if bits == 64 else FLOAT32)
    if bits == 8:
        arithmetic = Arithmetic(INT32, ops.Narrow(machine.activations, INT8, pairs_fit=True))
    elif bits == 16 and machine.has_dot(BFLOAT16):
        arithmetic = Arithmetic(FLOAT32, ops.Narrow(BFLOAT16, BFLOAT16))
    k = KernelBuilder(f"flops{bits}", machine)
    (thread,) = k.tasks(machine.threads)
    chains = machine.registers * 5 // 8 // (1 + (bits == 64))

    def loaded(number: Size) -> ir.Register:
        return k.cast(
            k.bitcast(k.load(data, number * machine.lanes + k.lane()), FLOAT32), arithmetic.dtype
        )

    sums = [k.variable(loaded(number), vector=True) for number in range(chains)]
    factor = k.load(data, k.lane()) if arithmetic.narrow else loaded(0)
    for _ in k.loop(0, _ITERATIONS):
        for total in sums:
            # Where a multiply-add is two instructions, a fixed product would leave the loop.
            left = total if total.dtype == factor.dtype else factor
            k.assign(total, arithmetic.add(k, left, factor, total))
    _keep(k, sums, sink, thread)
    steps = arithmetic.narrow.steps if arithmetic.narrow else 1
    return k.finish(), 2 * machine.threads * _ITERATIONS * chains * machine.lanes * steps


def _reads(machine: Machine, size: int, data: ir.Buffer, sink: ir.Buffer) -> tuple[ir.Kernel, int]:
    """A kernel, and the bytes that it reads."""
    k, repeats = KernelBuilder("reads", machine), max(1, _LEAST_TRAFFIC // size)
    (thread,) = k.tasks(machine.threads)
    sums = [k.variable(k.immediate(0, INT32), vector=True) for _ in range(8)]
    stream = size // 4 // machine.threads // len(sums)  # Several at once keep memory busier.
    for _ in k.loop(0, repeats):
        for vector in k.loop(0, stream // machine.lanes):
            for number, total in enumerate(sums):
                offset = (thread * len(sums) + number) * stream + vector * machine.lanes
                k.assign(total, k.apply("add", total, k.load(data, offset + k.lane())))
    _keep(k, sums, sink, thread)
    return k.finish(), size * repeats


def _keep(k: KernelBuilder, sums: list[ir.Variable], sink: ir.Buffer, thread: Size) -> None:
    result: ir.Register = sums[0]
    for total in sums[1:]:
        result = k.apply("add", result, total)
    k.store(sink, thread * k.machine.lanes + k.lane(), k.cast(result, FLOAT64))


def _executable(
    kernels: list[ir.Kernel], data: ir.Buffer, sink: ir.Buffer, threads: int
) -> Executable:
    """An executable with a step for each kernel."""
    program = ir.Procedure(tuple((kernel,) for kernel in kernels), (data,), (sink,), {}, (), ())
    inputs, outputs = (
        (TensorSpec("", x.dtype.name, (operator.index(x.size),)),) for x in (data, sink)
    )
    signature = Signature(inputs, outputs, Tree("dict"), Tree("tensor"))
    return load_procedure(
        program, signature, [Step(x.name, (), 0, 0) for x in kernels], (), threads
    )
