"""The GPU target: from a graph to Triton kernels and calls of the vendor's libraries."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from tensmith.core.dtypes import FLOAT8S, FLOATS
from tensmith.core.extras import require
from tensmith.core.origin import Origin, Problem, refusal
from tensmith.core.progress import log
from tensmith.errors import TensmithError
from tensmith.graph import ops
from tensmith.graph.ir import Graph, Node, Op
from tensmith.graph.ops.control import with_inner_nodes
from tensmith.graph.program import Entry, Program
from tensmith.graph.rewrite import everywhere
from tensmith.passes.as_pairs import as_pairs
from tensmith.passes.fold_constants import fold_constants
from tensmith.passes.share import share_subexpressions
from tensmith.passes.simplify import simplify
from tensmith.quant.recipe import Recipe
from tensmith.runtime.manifest import Step
from tensmith.targets.dump import Dump
from tensmith.targets.gpu.choose_calls import choose_calls
from tensmith.targets.gpu.emit import emit
from tensmith.targets.gpu.module import GpuModule
from tensmith.targets.gpu.narrow import keep_narrow
from tensmith.targets.gpu.placement import plan_stages
from tensmith.targets.target import Compiled, Target

if TYPE_CHECKING:
    from tensmith.targets.gpu.running import GpuExecutable

GPU = "cuda"  # PyTorch's builds for ROCm call their GPUs so too.
HAS_NO_FILE = (
    "a model for a GPU cannot be written to a file: it calls PyTorch and Triton as it runs, and a "
    "file must run without them. Compile it in the process that runs it, with tensmith.compile"
)
# Folding narrows the weights that the calls take, and simplifying cancels the casts between calls.
_LAST_PASSES = (simplify, fold_constants, keep_narrow, simplify, share_subexpressions)


@dataclass(frozen=True)
class GpuTarget(Target):
    device: Any = None  # PyTorch's, once a call has shown it
    is_frozen: bool = False
    name = GPU

    def check_options(self, recipe: Recipe, has_data: bool, falls_back: bool) -> None:
        if not recipe.is_exact:
            asked = 'io="int8"' if recipe.int8_io else f"the precision {recipe.precision}"
            raise TensmithError(
                f"{asked} is not supported on a GPU, which computes in the model's own types. For "
                "16 bits, convert the model and its arguments with .half() or .bfloat16()"
            )

    def check_tools(self) -> None:
        require("triton", "gpu", "compiling for a GPU")

    def lacks(self, op: Op) -> str | None:
        if isinstance(op, ops.LINEAR_ALGEBRA):
            return "matrices are factorised and solved only on a CPU"
        return "it has a kernel only for CPUs" if isinstance(op, ops.ON_BOXES) else None

    def check_entry(self, entry: Entry) -> None:
        problems = [
            Problem(node.origins[0] if node.origins else Origin("return"), reason)
            for node in with_inner_nodes(entry.graph.nodes)
            if (reason := self.lacks(node.op) or _obstacle(node))
        ]
        if problems:
            raise refusal("{count} cannot be compiled for a GPU", problems)

    def compile(self, program: Program, recipe: Recipe, dump: Dump) -> "GpuCompiled":
        modules = {name: generate(entry.graph, dump) for name, entry in program.entries.items()}
        return GpuCompiled(program, recipe, self, modules)


@dataclass(frozen=True)
class GpuCompiled(Compiled):
    target: GpuTarget
    modules: Mapping[str, GpuModule]

    def listing(self, entry: str) -> tuple[tuple[Step, ...], str]:
        return self.modules[entry].steps, self.modules[entry].source

    def load(self, entry: str) -> "GpuExecutable":
        from tensmith.targets.gpu.running import GpuExecutable  # which imports Triton

        return GpuExecutable(self.modules[entry], self.target.device, self.target.is_frozen)


def generate(graph: Graph, dump: Dump) -> GpuModule:
    real = everywhere(as_pairs, graph)
    real = dump.run(_LAST_PASSES, dump.graph("choose_calls", choose_calls(real)))
    log.info("Generating kernels")
    module = emit(plan_stages(real), graph)
    dump.plan(module.steps)
    dump.write("model.py", partial(str, module.source))
    return module


def _obstacle(node: Node) -> str | None:
    if isinstance(node.op, ops.Quantize | ops.Dequantize):
        return "it is quantised; pass the float model"
    if any(isinstance(x.op, ops.Key) for x in node.operands):
        return "it draws random numbers, which are compiled only for a CPU"
    if node.operands and any(x.dtype in FLOAT8S for x in (node, *node.operands)):
        return "FP8 is not supported there"
    if isinstance(node.op, ops.Conv) and (node.dtype not in FLOATS or node.rank > 5):
        return "cuDNN convolves only floats, along one to three axes"
    return None
