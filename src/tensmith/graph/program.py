"""A `Program`: all that a front end hands to the compiler."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tensmith.core.dtypes import Array
from tensmith.core.trees import Tree
from tensmith.graph import ops
from tensmith.graph.ir import Graph

FORWARD = "forward"  # the entry that calling the model itself runs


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

    inputs:  *arguments, *state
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
    def of(graph: Graph, name: str = FORWARD, state: Sequence[str] = ()) -> "Entry":
        """With an argument for each input. The last outputs are the new values of the `state`."""
        names, count = _input_names(graph), len(graph.inputs) - len(state)
        outputs = [f"output.{number}" for number in range(len(graph.outputs) - len(state))]
        results = Tree("tuple", (Tree("tensor"),) * len(outputs))
        updates = range(count, len(names))
        return Entry(graph, Tree.of_names(names[:count]), results, outputs, name, state, updates)

    @property
    def input_names(self) -> list[str]:
        """Of the arguments' tensors."""
        return _input_names(self.graph)[: len(self.graph.inputs) - len(self.state)]


@dataclass(frozen=True)
class Program:
    """Entry points over one set of weights and one state."""

    entries: Mapping[str, Entry]
    # By name, a function that gives the value of now.
    state: Mapping[str, Callable[[], Array]] = field(default_factory=dict)

    @staticmethod
    def of(entries: Iterable[Entry], state: Mapping[str, Array] | None = None) -> "Program":
        readers = {name: array.view for name, array in (state or {}).items()}
        return Program({entry.name: entry for entry in entries}, readers)

    def with_entries(self, change: Callable[[Entry], Entry]) -> "Program":
        return replace(self, entries={name: change(x) for name, x in self.entries.items()})


def _input_names(graph: Graph) -> list[str]:
    return [node.op.name for node in graph.inputs if isinstance(node.op, ops.Input)]
