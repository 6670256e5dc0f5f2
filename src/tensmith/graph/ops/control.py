"""Loops and branches. Each holds graphs of its own, and `Result` nodes take what it gives."""

from __future__ import annotations

import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from tensmith.core.dtypes import BOOL, INT64, Array
from tensmith.core.symbolic import Size, total
from tensmith.errors import CompilerBug
from tensmith.graph.ir import Graph, Node, Op, Resolve, TensorType, require

FLAG = TensorType(BOOL, ())
COUNT = TensorType(INT64, ())

Run: TypeAlias = Callable[[Graph, Sequence[Array]], list[Array]]


@dataclass(frozen=True, eq=False)
class Control(Op):
    """It has several results, and the node's own value is not used."""

    graphs: tuple[Graph, ...] = field(repr=False)

    @property
    @abstractmethod
    def results(self) -> list[TensorType]: ...

    @abstractmethod
    def run(self, resolve: Resolve, run: Run, *operands: Array) -> list[Array]:
        """The operator's meaning, given a way to run a graph."""

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        raise CompilerBug("it has several results")

    def with_graphs(self, change: Callable[[Graph], Graph]) -> Control:
        return replace(self, graphs=tuple(map(change, self.graphs)))


@dataclass(frozen=True, eq=False)
class Branch(Control):
    """Runs the first graph on the other operands if the first is true, and else the second."""

    @property
    def results(self) -> list[TensorType]:
        return [output.type for output in self.graphs[0].outputs]

    def infer(self, *operands: TensorType) -> TensorType:
        for graph in self.graphs:
            require(operands == (FLAG, *(x.type for x in graph.inputs)), "the operands must fit")
            gives = [output.type for output in graph.outputs]
            require(gives == self.results, "both branches must give the same shapes and types")
        return FLAG

    def run(self, resolve: Resolve, run: Run, *operands: Array) -> list[Array]:
        return run(self.graphs[0 if operands[0] else 1], operands[1:])


@dataclass(frozen=True, eq=False)
class Loop(Control):
    """Runs its graph while the flag is set, and at most `limit` times.

        operands: flag, *carried, *fixed
        graph:    count, *carried, *fixed  ->  flag, *carried, *rows
        results:  *carried, *stacks

    A stack has one row from each iteration, so a loop that has stacks must run to its limit.
    """

    carried: int
    limit: Size | None

    @property
    def results(self) -> list[TensorType]:
        _, *outputs = (output.type for output in self.graphs[0].outputs)
        rows, iterations = outputs[self.carried :], 0 if self.limit is None else self.limit
        return [
            *outputs[: self.carried],
            *(TensorType(x.dtype, (iterations, *x.shape)) for x in rows),
        ]

    def infer(self, *operands: TensorType) -> TensorType:
        (graph,) = self.graphs
        takes, gives = ([x.type for x in nodes] for nodes in (graph.inputs, graph.outputs))
        require(takes == [COUNT, *operands[1:]] and operands[0] == FLAG, "the operands must fit")
        kept = slice(1 + self.carried)
        require(gives[kept] == list(operands[kept]), "a loop must keep its shapes and types")
        return FLAG

    def run(self, resolve: Resolve, run: Run, *operands: Array) -> list[Array]:
        kept = 1 + self.carried
        state, iterations = list(operands[:kept]), []
        for count in itertools.count() if self.limit is None else range(resolve(self.limit)):
            if not state[0]:
                break
            given = run(self.graphs[0], [np.array(count, INT64), *state[1:], *operands[kept:]])
            state = given[:kept]
            iterations.append(given[kept:])
        return [*state[1:], *map(np.stack, zip(*iterations, strict=True))]

    def flops(self, result: TensorType, *operands: TensorType) -> Size:
        """None are counted where the data decides how many iterations there are."""
        iterations = 0 if self.limit is None else self.limit
        return iterations * total(node.flops for node in self.graphs[0].nodes)


@dataclass(frozen=True)
class Result(Op):
    """One result of the loop, branch or launch that is its operand."""

    position: int
    type: TensorType = field(repr=False)

    def infer(self, *operands: TensorType) -> TensorType:
        return self.type

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        result: Array = operands[0][self.position]
        return result


def with_inner_nodes(nodes: Iterable[Node]) -> list[Node]:
    """The nodes, and after them those inside their loops and branches, at any depth."""
    found = list(nodes)
    for node in found:  # which grows meanwhile
        if isinstance(node.op, Control):
            found += [inner for graph in node.op.graphs for inner in graph.nodes]
    return found
