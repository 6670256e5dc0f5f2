"""A `Program`: all that a front end hands to the compiler."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tensmith.core.constants import Weight
from tensmith.core.dtypes import Array
from tensmith.core.trees import FORWARD, Tree
from tensmith.graph import ops
from tensmith.graph.interpreter import Evaluate, by_definition, interpret
from tensmith.graph.ir import Graph


@dataclass(frozen=True)
class Example:
    """The call that an entry was traced with. Calibration reads its batches as such calls."""

    shapes: Sequence[tuple[int, ...]]
    order: Sequence[str]  # of the arguments, as the caller wrote them
    to_array: Callable[[object], object] = lambda x: x  # for a tensor of the model's framework
    retrace: Callable[[Sequence[Array]], Graph] | None = None  # for arguments of other shapes


@dataclass(frozen=True)
class Entry:
    """An entry point: a pure graph, and what its inputs and outputs stand for.

    inputs:  *arguments, *state, and a key if it draws random numbers
    outputs: *results, *new values of the inputs that `updates` lists
    """

    graph: Graph
    arguments: Tree  # a dict from each parameter's name to its structure, in calling order
    results: Tree
    output_names: Sequence[str]
    name: str = FORWARD
    state: Sequence[str] = ()
    updates: Sequence[int] = ()
    example: Example | None = None

    @staticmethod
    def of(
        graph: Graph, name: str = FORWARD, state: Sequence[str] = (), updated: Sequence[str] = ()
    ) -> "Entry":
        """With an argument for each input, and a tuple of results. `updated` is of the state."""
        count = len(_input_names(graph)) - len(state)
        outputs = [f"output.{number}" for number in range(len(graph.outputs) - len(updated))]
        arguments = Tree.of_names(_input_names(graph)[:count])
        results = Tree("tuple", (Tree("tensor"),) * len(outputs))
        updates = [count + state.index(x) for x in updated]
        return Entry(graph, arguments, results, outputs, name, state, updates)

    def interpret(
        self, inputs: Sequence[Array], compute: Evaluate = by_definition
    ) -> tuple[list[Array], list[Array]]:
        """In NumPy: the results, and what the inputs become. It changes none of them."""
        outputs, after = interpret(self.graph, inputs, compute), list(inputs)
        for number, new in zip(self.updates, outputs[len(self.output_names) :], strict=True):
            after[number] = np.array(new, order="C")
        return outputs[: len(self.output_names)], after

    @property
    def input_names(self) -> list[str]:
        """Of the arguments' tensors."""
        return _input_names(self.graph)[: -len(self.state) or None]

    @property
    def draws(self) -> bool:
        return any(isinstance(node.op, ops.Key) for node in self.graph.inputs)


@dataclass(frozen=True)
class Program:
    """Entry points over one set of weights and one state."""

    entries: Mapping[str, Entry]
    weights: Mapping[str, Weight] = field(default_factory=dict)
    # By name, a function that gives the value of now.
    state: Mapping[str, Callable[[], Array]] = field(default_factory=dict)

    def joined(self, other: "Program") -> "Program":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Program(*({**own, **more} for own, more in pairs))

    def with_entries(self, change: Callable[[Entry], Entry]) -> "Program":
        return replace(self, entries={name: change(x) for name, x in self.entries.items()})


def _input_names(graph: Graph) -> list[str]:
    return [node.op.name for node in graph.inputs if type(node.op) is ops.Input]
