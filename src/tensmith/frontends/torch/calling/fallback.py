"""Runs a model of which only parts are compiled."""

import operator
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx

from tensmith import pipeline
from tensmith.core.symbolic import Symbol, evaluate
from tensmith.frontends.torch import internals
from tensmith.frontends.torch.calling.gpu import build_for_gpu
from tensmith.frontends.torch.capture import Capture
from tensmith.frontends.torch.dtypes import laid_out_like, to_array, to_tensor
from tensmith.frontends.torch.partition import FxPartition, Part
from tensmith.frontends.torch.problems import origin_of
from tensmith.options import Options
from tensmith.runtime.executable import Executable
from tensmith.runtime.manifest import Step
from tensmith.targets.cpu.describe import Interface
from tensmith.targets.dump import Dump

if TYPE_CHECKING:
    from tensmith.targets.gpu.running import GpuExecutable


class PartitionedModel:
    def __init__(self, capture: Capture, partition: FxPartition, options: Options) -> None:
        self.capture, self.pieces = capture, partition.pieces
        self.executables: dict[int, Executable | GpuExecutable] = {}
        self.sources: list[str] = []
        self.plan: list[Step] = []
        self._last_uses: dict[fx.Node, int] = {}
        for number, piece in enumerate(self.pieces):
            self._last_uses |= dict.fromkeys(_reads(piece), number)
            if isinstance(piece, Part) and options.gpu:
                on_gpu = build_for_gpu(piece.graph, options, Dump(options.dump), capture.device)
                self.executables[number] = on_gpu
                self.sources.append(on_gpu.module.source)
                self.plan += on_gpu.module.steps
            elif isinstance(piece, Part):
                built = pipeline.build(piece.graph, Interface.flat(piece.graph), options)
                self.executables[number] = Executable(built.artifact, options.threads)
                self.sources.append(built.source)
                self.plan += built.artifact.manifest.steps
            elif _is_step(piece):
                self.plan.append(Step("pytorch", (origin_of(piece, capture.boundary.root),), 0, 0))
        for output in capture.boundary.outputs:
            self._last_uses[output] = len(self.pieces)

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
                    results = self._run_part(
                        number, piece, [values[x] for x in piece.inputs], sizes
                    )
                    values |= zip(piece.outputs, results, strict=True)
                    ours.update(piece.outputs)
                else:
                    values[piece] = call(piece)
                for node in _reads(piece):
                    if self._last_uses[node] == number:
                        values.pop(node, None)
            # PyTorch's results may be views of the arguments, of the weights or of each other.
            return [value_of(node).clone() for node in boundary.outputs]

    def _run_part(
        self, number: int, part: Part, tensors: Sequence[Tensor], sizes: Mapping[Symbol, int]
    ) -> list[Tensor]:
        executable = self.executables[number]
        if isinstance(executable, Executable):
            return list(map(to_tensor, executable.run(list(map(to_array, tensors)))))
        with internals.unseen_by_modes():
            results = zip(executable.run(tensors, sizes), part.outputs, strict=True)
            return [tensor.to(node.meta["val"].device) for tensor, node in results]


def _reads(piece: Part | fx.Node) -> Sequence[fx.Node]:
    return piece.inputs if isinstance(piece, Part) else piece.all_input_nodes


def _is_step(node: fx.Node) -> bool:
    """Arithmetic on numbers, and picking one of several results, are not."""
    gives_tensors = isinstance(node.meta.get("val"), Tensor | tuple | list)
    return gives_tensors and node.target is not operator.getitem
