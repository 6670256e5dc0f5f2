"""Writes a graph as one Python module: its Triton kernels, and a `run` that launches each step."""

import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from tensmith.core.dtypes import INT32, PART
from tensmith.graph import ops
from tensmith.graph.ir import Graph, Node, TensorType
from tensmith.schedule.fusion import Stage
from tensmith.targets.gpu.calls import CALLS
from tensmith.targets.gpu.host import Host
from tensmith.targets.gpu.kernels import write_kernel
from tensmith.targets.gpu.module import CUDA_OPTIONS, GpuModule, HostWeight, LaunchSite
from tensmith.targets.gpu.placement import TRUE, GpuLayouts, StagePlan, plan_stages, row_major
from tensmith.targets.gpu.spelling import HELPERS
from tensmith.targets.gpu.steps import name_of, step_of, work_of

_HEAD = f'''\
"""A model compiled by Tensmith for a GPU."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from triton.language.extra import libdevice

no_flush = {{}} if torch.version.hip else {CUDA_OPTIONS}'''


def emit(plan: StagePlan, graph: Graph) -> GpuModule:
    """`graph` has the types that the caller sees: where those are complex, the plan has pairs."""
    writer = _ModuleWriter(plan.graph)
    work = tuple(map(work_of, plan.stages))
    inputs = [f"x{number}" for number in range(len(graph.inputs))]
    views = writer.graph(plan, _viewed("real", inputs, graph.inputs), is_outer=True)
    outputs = _viewed("complex", views, graph.outputs)
    return GpuModule(
        writer.source(inputs, outputs),
        tuple((x.op.name, x.type) for x in graph.inputs if isinstance(x.op, ops.Input)),
        graph.dimensions,
        tuple(writer.weights),
        tuple(writer.failures),
        tuple(writer.launches),
        writer.user_launches,
        tuple(map(step_of, plan.stages, work)),
        work,
        not graph.dimensions and not writer.reads_flags,
    )


def _viewed(how: str, tensors: Sequence[str], nodes: Sequence[Node]) -> list[str]:
    pairs = zip(tensors, nodes, strict=True)
    return [f"torch.view_as_{how}({x})" if node.dtype in PART else x for x, node in pairs]


class _ModuleWriter:
    def __init__(self, graph: Graph) -> None:
        self.sizes = {dimension: f"size{n}" for n, dimension in enumerate(graph.dimensions)}
        self.host = Host(dict(self.sizes.items()))
        self.weights: list[HostWeight] = []
        self.failures: dict[str, int] = {}
        self.launches: list[LaunchSite] = []
        self.user_launches: dict[str, ops.Launch] = {}
        self.reads_flags = False  # of loops or branches, on the host
        self._top = _HEAD.splitlines()  # and then the kernels
        self._kernels: dict[tuple[str, ...], tuple[str, int]] = {}  # the name and the first line
        self._run: list[str] = []
        self._depth, self._step = 1, 0
        self._serials = itertools.count()
        self._names: dict[Node, str] = {}  # of the tensors in memory
        self._results: dict[Node, list[str]] = {}

    def source(self, inputs: Sequence[str], outputs: Sequence[str]) -> str:
        kernels = "\n".join(self._top)
        helpers = [x for name, x in HELPERS.items() if re.search(rf"\b{name}\b", kernels)]
        head = ["def run(inputs, weights, sizes, device, lap):"]
        for names, given in ((inputs, "inputs"), (self.sizes.values(), "sizes")):
            head += [f"    [{', '.join(names)}] = {given}"] * bool(names)
        if self.failures:
            flags = f"torch.zeros({len(self.failures)}, dtype=torch.int32, device=device)"
            head, outputs = [*head, f"    failed = {flags}"], [*outputs, "failed"]
        run = "\n".join([*head, *self._run, f"    return [{', '.join(outputs)}]\n"])
        return "\n\n\n".join([kernels, *(f"@triton.jit\n{x}" for x in helpers), run])

    def graph(self, plan: StagePlan, inputs: Sequence[str], is_outer: bool = False) -> list[str]:
        """Writes the stages, and gives an expression for each output."""
        graph, memory = plan.graph, plan.memory
        self._names.update(zip(graph.inputs, inputs, strict=True))
        last_readers = {node: stage for stage in plan.stages for node in stage.reads}
        for output in graph.outputs:
            last_readers.pop(memory.view_of(output).base, None)
        made = {stage.root for stage in plan.stages if not isinstance(stage.root.op, ops.Control)}
        for number, stage in enumerate(plan.stages):
            if is_outer:
                self._step = number
                # `ascii` keeps a line break in a user's names from ending the comment.
                origins = dict.fromkeys(map(str, stage.root.origins))
                self._run += [
                    "",
                    f"    # {number} {name_of(stage)}: {ascii(', '.join(origins))[1:-1]}",
                ]
            self._stage(stage, memory)
            if dead := [
                self._names[x] for x in stage.reads if x in made and last_readers.get(x) is stage
            ]:
                self._write(f"del {', '.join(dead)}")
            if is_outer:
                self._write("lap()")
        return [self._view(output, memory) for output in graph.outputs]

    def _stage(self, stage: Stage, memory: GpuLayouts) -> None:
        root = stage.root
        if not isinstance(root.op, (*CALLS, ops.Control)):
            self._launch(stage, memory)
            return
        operands = ["True" if x.op == TRUE else self._view(x, memory) for x in root.operands]
        match root.op:
            case ops.Loop() as loop:
                self._results[root] = self._loop(loop, *operands)
            case ops.Branch() as branch:
                self._results[root] = self._branch(branch, *operands)
            case ops.Launch() as launch:
                self._results[root] = self._launch_users(launch, operands)
            case _:
                self._names[root] = self._let(self.host.call(root, operands))

    def _launch(self, stage: Stage, memory: GpuLayouts) -> None:
        root = stage.root
        steps = None if memory.orders[root] == row_major(root.shape) else memory.steps(root)
        self._names[root] = self._let(self.host.empty(root.type, steps))
        if root.type.size == 0:
            return
        kernel, programs, warps = write_kernel(stage, memory)
        text = (", ".join(kernel.parameters), *(line for line, _ in kernel.lines))
        if text not in self._kernels:
            name = f"{name_of(stage)}_{len(self._kernels)}"
            self._top += ["", "", "@triton.jit", f"def {name}({text[0]}):"]
            self._kernels[text] = name, len(self._top) + 1
            self._top += text[1:]
        name, first = self._kernels[text]
        tensors = (*kernel.tensors, root)
        flags = [self.failures.setdefault(x, len(self.failures)) for x in kernel.flags]
        # As on a CPU, a multiplication and an addition round twice unless the graph fuses them.
        options = {"num_warps": warps, "enable_fp_fusion": False}
        arguments = [
            *(self._tensor(node, memory) for node in tensors),
            *(f"failed[{flag}:]" for flag in flags),
            *(self.sizes[dimension] for dimension in kernel.dimensions),
            *(f"{option}={value}" for option, value in options.items()),
            "**no_flush",
        ]
        self._write(f"{name}[{self.host.sizes([programs])}]({', '.join(arguments)})")
        types = (*(x.type for x in tensors), *(TensorType(INT32, (1,)) for _ in flags))
        origins = {line: x for line, (_, x) in enumerate(kernel.lines, first) if x}
        self.launches.append(
            LaunchSite(
                self._step, name, (*types, *kernel.dimensions), options | CUDA_OPTIONS, origins
            )
        )

    def _launch_users(self, op: ops.Launch, arrays: list[str]) -> list[str]:
        """Launches a user's kernel on copies, as an operand may be a weight or be read later."""
        name = f"jit_{op.program.identifier}_{len(self.user_launches)}"
        self.user_launches[name] = op
        for number in op.program.written:
            arrays[number] = self._let(f"{arrays[number]}.clone()")
        grid, numbers = map(self.host.sizes, (op.grid, op.numbers))
        self._write(f"{name}({grid}, [{', '.join(arrays)}], {numbers})")
        return [arrays[number] for number in op.program.written]

    def _branch(self, op: ops.Branch, flag: str, *operands: str) -> list[str]:
        self.reads_flags = True
        inputs, results = list(map(self._let, operands)), [self._fresh() for _ in op.results]
        for head, graph in zip((f"if {flag}", "else"), op.graphs, strict=True):
            with self._block(head):
                self._assign(results, self.graph(plan_stages(graph, is_inner=True), inputs))
        return results

    def _loop(self, op: ops.Loop, *operands: str) -> list[str]:
        (graph,), iteration = op.graphs, self._fresh("turn")
        is_counted = operands[0] == "True" and graph.outputs[0].op == TRUE
        graph = replace(graph, outputs=graph.outputs[is_counted:])
        state = [self._fresh() for _ in operands[is_counted : 1 + op.carried]]
        self._assign(state, operands[is_counted : 1 + op.carried])
        fixed = list(map(self._let, operands[1 + op.carried :]))
        stacks = [self._let(self.host.empty(kind)) for kind in op.results[op.carried :]]
        carried = state[len(state) - op.carried :]
        limit = "1 << 62" if op.limit is None else self.host.size(op.limit)
        with self._block(f"for {iteration} in range({limit})"):
            if not is_counted:
                self.reads_flags = True
                with self._block(f"if not {state[0]}"):
                    self._write("break")
            count = "None"
            if graph.users()[graph.inputs[0]] or graph.inputs[0] in graph.outputs:
                count = self._let(f"torch.full((), {iteration}, dtype=torch.int64, device=device)")
            outputs = self.graph(plan_stages(graph, is_inner=True), [count, *carried, *fixed])
            for stack, row in zip(stacks, outputs[len(state) :], strict=True):
                self._write(f"{stack}[{iteration}] = {row}")
            self._assign(state, outputs[: len(state)])
            if self.failures and not is_counted:  # What a failure leaves might never end the loop.
                with self._block("if failed.any()"):
                    self._write("break")
        return [*carried, *stacks]

    def _tensor(self, node: Node, memory: GpuLayouts) -> str:
        if isinstance(node.op, ops.Result):
            return self._results[node.operands[0]][node.op.position]
        if node not in self._names and isinstance(node.op, ops.Constant):
            self._names[node] = f"weights[{len(self.weights)}]"
            self.weights.append(HostWeight(node.op.data.read(), memory.orders[node]))
        return self._names[node]

    def _view(self, node: Node, memory: GpuLayouts) -> str:
        base, shape, steps, start = memory.view_of(node)
        tensor, host = self._tensor(base, memory), self.host
        if base is node:
            return tensor
        return f"{tensor}.as_strided({host.sizes(shape)}, {host.sizes(steps)}, {host.size(start)})"

    def _write(self, line: str) -> None:
        self._run.append("    " * self._depth + line)

    def _fresh(self, stem: str = "t") -> str:
        return f"{stem}{next(self._serials)}"

    def _let(self, text: str) -> str:
        name = text if text.isidentifier() else self._fresh()
        if name != text:
            self._write(f"{name} = {text}")
        return name

    def _assign(self, names: Sequence[str], values: Sequence[str]) -> None:
        self._write(f"{', '.join(names)} = {', '.join(values)}" if names else "pass")

    @contextmanager
    def _block(self, head: str) -> Iterator[None]:
        self._write(f"{head}:")
        self._depth += 1
        yield
        self._depth -= 1
