"""Judges the inner loop of a large product on Arm's server cores, by llvm-mca's models of them.

It needs zig, and an `llvm-mca` of version 17 or later on the PATH.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tensmith.core.dtypes import FLOAT32
from tensmith.core.origin import Origin
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.program import Entry
from tensmith.quant.recipe import Recipe
from tensmith.targets.cpu.isa import NEON, NEON_DOT, NEON_MMLA, Isa
from tensmith.targets.cpu.pipeline import CpuTarget
from tensmith.targets.cpu.platform import Platform

CORES = ("neoverse-n1", "neoverse-n2", "neoverse-v1", "neoverse-v2")
# The instruction that each case is made of, and its multiply-adds.
CASES = (
    (NEON, "fp32", "fmla", 4),
    (NEON_DOT, "int8", "sdot", 16),
    (NEON_MMLA, "int8", "smmla", 32),
    (NEON_MMLA, "bf16", "bfmmla", 16),
)
TURNS = 200


def assembly(isa: Isa, precision: str) -> str:
    g = GraphBuilder()
    g.origins = (Origin("product"),)
    weights = g.constant(np.random.default_rng(0).standard_normal((768, 768), FLOAT32))
    graph = g.finish([g.add(ops.MatMul(), g.input("x", FLOAT32, (192, 768)), weights)])
    target = CpuTarget(Platform("aarch64", "linux", "aarch64", (isa,)))
    (variant,) = target.generate(Entry.of(graph), Recipe(precision)).variants
    command = [sys.executable, "-m", "ziglang", "cc", "-target", "aarch64-linux-gnu", "-O2", "-g0"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.c").write_text(variant.code.source.text)
        subprocess.run([*command, "-w", "-S", "model.c", "-o", "model.s"], cwd=folder, check=True)
        return Path(folder, "model.s").read_text()


def inner_loop(text: str, instruction: str) -> list[str]:
    """The instructions of the loop of one block that has the most of these."""
    loops = re.findall(r"(?ms)^(\.LBB\w+):((?:(?!^\.LBB).)*?\1$)", text)
    body = max((body for _, body in loops), key=lambda body: body.count(instruction))
    return re.findall(r"(?m)^\s+([a-z].*)$", body)[:-1]


def cycles(lines: list[str], core: str) -> float:
    command = ["llvm-mca", "-mtriple=aarch64", f"-mcpu={core}", f"-iterations={TURNS}"]
    report = subprocess.check_output(command, input="\n".join(lines), text=True)
    return int(re.findall(r"Total Cycles: +(\d+)", report)[0]) / TURNS


def main() -> None:
    print("Multiply-adds in a cycle, and as a share of a loop of that instruction alone.")
    print(f"| Instruction | {' | '.join(CORES)} |\n" + "|---" * (1 + len(CORES)) + "|")
    for isa, precision, instruction, each in CASES:
        loop, cells = inner_loop(assembly(isa, precision), instruction), []
        products = [line for line in loop if line.startswith(instruction)]
        for core in CORES:
            if isa is NEON_MMLA and core == "neoverse-n1":
                cells.append("")
                continue
            whole, bare = cycles(loop, core), cycles(products, core)
            cells.append(f"{each * len(products) / whole:.1f}, {bare / whole:.0%}")
        print(f"| `{instruction}` | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
