"""Runs a model of which only parts are compiled."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from tensmith import pipeline
from tensmith.core.symbolic import Symbol, evaluate
from tensmith.core.trees import FORWARD
from tensmith.frontends.torch import internals
from tensmith.frontends.torch.calling.effects import run_in_place
from tensmith.frontends.torch.calling.gpu import list_for_gpu
from tensmith.frontends.torch.capture import Capture
from tensmith.frontends.torch.dtypes import laid_out_like
from tensmith.frontends.torch.partition import FxPartition, Part
from tensmith.frontends.torch.problems import origin_of
from tensmith.graph.program import Entry
from tensmith.options import Options
from tensmith.runtime.executable import Executable
from tensmith.runtime.manifest import Step


def run_on_tensors(
    runner: Any, tensors: Sequence[Tensor], sizes: Mapping[Symbol, int]
) -> list[Tensor]:
    """Runs an `Executable`, a `GpuExecutable` or a `PartitionedModel`."""
    if isinstance(runner, PartitionedModel):
        return runner.run(tensors, sizes)
    if isinstance(runner, Executable):
        return run_in_place(runner, tensors)
    with internals.unseen_by_modes():  # The steps stand for the operators that they call.
        return list(runner.run(tensors, sizes))


class PartitionedModel:
    def __init__(self, capture: Capture, partition: FxPartition, options: Options) -> None:
        self.capture, self.pieces, self.problems = capture, partition.pieces, partition.problems
        self.graphs = [piece.graph for piece in self.pieces if isinstance(piece, Part)]
        self.plan: tuple[Step, ...] = ()
        self._runners: dict[int, Any] = {}
        self._last_uses: dict[fx.Node, int] = {}
        sources = list[str]()
        for number, piece in enumerate(self.pieces):
            self._last_uses |= dict.fromkeys(_reads(piece), number)
            if isinstance(piece, Part):
                compiled = pipeline.compile_part(Entry.of(piece.graph), options)
                list_for_gpu(compiled)
                self._runners[number] = compiled.load(FORWARD)
                steps, source = compiled.listing(FORWARD)
                self.plan, sources = self.plan + steps, [*sources, source]
            elif _is_step(piece):
                self.plan += (Step("pytorch", (origin_of(piece, capture.boundary.root),), 0, 0),)
        self.source = "\n".join(sources)
        self._last_uses |= dict.fromkeys(capture.boundary.outputs, len(self.pieces))

    def run(self, tensors: Sequence[Tensor], sizes: Mapping[Symbol, int]) -> list[Tensor]:
        boundary = self.capture.boundary
        given = zip(boundary.inputs, tensors, strict=True)
        values: dict[fx.Node, Any] = {node: tensor.detach() for (_, node), tensor in given}
        ours: set[fx.Node] = set()

        def value_of(node: fx.Node) -> Any:
            example = node.meta.get("val")
            if node in values:
                is_foreign = node in ours or node.op == "placeholder"
                if is_foreign and isinstance(example, Tensor):
                    return laid_out_like(values[node], example)
                return values[node]
            if node in boundary.weights:
                return boundary.weights[node][1]
            if node.op == "get_attr":
                return operator.attrgetter(str(node.target))(boundary.module)
            if isinstance(example, torch.SymInt):
                return evaluate(self.capture.sizes.size(example), sizes)
            return example if node.op == "placeholder" else call(node)

        def call(node: fx.Node) -> Any:
            assert callable(node.target)
            args: Any = fx.node.map_arg((node.args, node.kwargs), value_of)
            return node.target(*args[0], **args[1])

        with torch.no_grad(), torch.autocast(self.capture.device.type, enabled=False):
            for number, piece in enumerate(self.pieces):
                if isinstance(piece, Part):
                    inputs = [values[x] for x in piece.inputs]
                    results = run_on_tensors(self._runners[number], inputs, sizes)
                    for node, tensor in zip(piece.outputs, results, strict=True):
                        values[node] = tensor.to(node.meta["val"].device)
                    ours.update(piece.outputs)
                else:
                    values[piece] = call(piece)
                for node in _reads(piece):
                    if self._last_uses[node] == number:
                        values.pop(node, None)
            # PyTorch's results may be views of the arguments, of the weights or of each other.
            return [value_of(node).clone() for node in boundary.outputs]


def _reads(piece: Part | fx.Node) -> Sequence[fx.Node]:
    return piece.inputs if isinstance(piece, Part) else piece.all_input_nodes


def _is_step(node: fx.Node) -> bool:
    """Arithmetic on numbers, and picking one of several results, are not."""
    gives_tensors = isinstance(node.meta.get("val"), Tensor | tuple | list)
    return gives_tensors and node.target is not operator.getitem
