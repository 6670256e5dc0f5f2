"""Tells an exported graph's arguments, weights and state apart, and its results from updates."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from tensmith.errors import TensmithError
from tensmith.frontends.torch.internals import memory_of


@dataclass(frozen=True)
class Boundary:
    """A functional graph, and what its inputs and outputs stand for."""

    module: fx.GraphModule
    root: str  # the path of the user's model among the paths of the graph's modules
    inputs: Sequence[tuple[str, fx.Node]]  # the tensors of the arguments, and then the state
    state: Sequence[Tensor]  # the model's own tensors that it changes
    weights: Mapping[fx.Node, tuple[str, object]]  # and those that it does not, with their names
    outputs: Sequence[fx.Node]  # the tensors of the result, and then new values for inputs
    output_places: Sequence[int]  # where those are among the results of the graph
    updates: Sequence[int]  # which input each new value is for
    reads_strides: bool  # It has operators that see how the inputs lie in memory.

    @property
    def named_state(self) -> dict[str, Tensor]:
        names = [name for name, _ in self.inputs[len(self.inputs) - len(self.state) :]]
        return dict(zip(names, self.state, strict=True))

    def with_state(self, state: Mapping[str, Tensor]) -> "Boundary":
        """Those of these that it reads or writes become its state."""
        given = len(self.inputs) - len(self.state)
        nodes = {id(x): node for x, (_, node) in zip(self.state, self.inputs[given:], strict=True)}
        ids, memory = set(map(id, state.values())), set(map(memory_of, state.values()))
        weights = dict(self.weights)
        for node, (name, value) in self.weights.items():
            if id(value) in ids and node.users:
                del weights[node]
                node.replace_all_uses_with(nodes.setdefault(id(value), node))
            elif node.users and isinstance(value, Tensor) and memory_of(value) in memory:
                raise TensmithError(
                    f"{name} shares memory with a buffer that an entry updates: read that buffer"
                )
        self.module.recompile()
        own = {name: x for name, x in state.items() if id(x) in nodes}
        inputs = [*self.inputs[:given], *((name, nodes[id(x)]) for name, x in own.items())]
        order = [node for _, node in inputs]
        updates = [order.index(self.inputs[number][1]) for number in self.updates]
        values: Any = self.module.graph.output_node().args[0]
        outputs = [values[place] for place in self.output_places]
        return replace(
            self,
            inputs=inputs,
            state=list(own.values()),
            weights=weights,
            outputs=outputs,
            updates=updates,
        )

    def keeping(self, numbers: Iterable[int]) -> "Boundary":
        """With only these of its outputs, and the updates."""
        kept = [*numbers, *range(len(self.outputs) - len(self.updates), len(self.outputs))]
        places = [self.output_places[number] for number in kept]
        return replace(self, outputs=[self.outputs[n] for n in kept], output_places=places)


def find_boundary(
    program: ExportedProgram,
    root: str,
    names: Sequence[str],
    input_numbers: Sequence[int],
    output_numbers: Sequence[int],
) -> Boundary:
    """The numbers give each tensor's place among the program's own inputs or outputs."""
    signature, stored = program.graph_signature, {**program.constants, **program.state_dict}
    placeholders = program.graph.find_nodes(op="placeholder")
    given, by_target = [], {}
    weights: dict[fx.Node, tuple[str, Any]] = {}
    for node, spec in zip(placeholders, signature.input_specs, strict=True):
        by_target[spec.target or node.name] = node
        if spec.kind is InputKind.USER_INPUT:
            given.append(node)
        else:
            weights[node] = str(spec.target).removeprefix(f"{root}."), stored.get(spec.target or "")
    inputs = [(name, given[number]) for name, number in zip(names, input_numbers, strict=True)]
    values: Any = program.graph.output_node().args[0]
    results, new_values, updates, state = [], [], [], []
    for place, output in enumerate(signature.output_specs):
        if output.kind is OutputKind.USER_OUTPUT:
            results.append(place)
        elif output.kind is not OutputKind.TOKEN:
            changed = by_target[str(output.target)]
            if changed in weights:
                name, tensor = weights.pop(changed)
                inputs.append((name, changed))
                state.append(tensor)
            new_values.append(place)
            updates.append([node for _, node in inputs].index(changed))
    places = [*(results[number] for number in output_numbers), *new_values]
    outputs, is_strided = [values[place] for place in places], reads_strides(program.graph)
    return Boundary(
        program.graph_module, root, inputs, state, weights, outputs, places, updates, is_strided
    )


def reads_strides(graph: fx.Graph) -> bool:
    return any("as_strided" in str(node.target) for node in graph.nodes)
