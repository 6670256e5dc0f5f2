"""Finds the elementwise stages that can write over an operand.

A large intermediate gives its place to the last stage that reads it. An update of state waits for
the commit, which spares a copy and its place in the arena:

    run: new = w - rate * g    commit: w = new    ->    commit: w = w - rate * g

A failed call still changes nothing, since only work that cannot fail is deferred.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from tensmith.core.machine import Machine
from tensmith.core.symbolic import typical
from tensmith.graph import ops
from tensmith.graph.ir import Graph, Node
from tensmith.schedule.chains import Chain
from tensmith.schedule.fusion import Stage

Step = tuple[Chain, ...]

_LARGE = 8  # times the cache


def deferred_steps(graph: Graph, steps: Sequence[Step], updates: Sequence[int]) -> list[Step]:
    """`updates` has the number of the input that each of the last outputs is the new value of."""
    new_values = graph.outputs[len(graph.outputs) - len(updates) :]
    olds = {new: graph.inputs[number] for new, number in zip(new_values, updates, strict=True)}
    ordered, readers = graph.ordered_nodes(), defaultdict[Node, list[bool]](list)
    deferred = []
    for step in reversed(steps):
        first, *others = stages = [stage for chain in step for stage in chain.stages]
        old = olds.get(first.root)
        is_deferred = (
            old is not None
            and not others
            and all(readers[first.root])  # whether each later one is deferred
            and not any(readers[old])
            and ordered.isdisjoint(first.nodes)
            and _may_overwrite(first, old)
            and _cannot_fail(first)
            and _pays(first, olds)
        )
        deferred += [step] * is_deferred
        for node in (x for stage in stages for x in stage.reads):
            readers[node].append(is_deferred)
    return deferred[::-1]


def find_heirs(
    steps: Sequence[Step], fixed: Collection[Node], machine: Machine
) -> dict[Node, Node]:
    """For some large intermediates, the one that takes its place. The `fixed` have their own."""
    chains = [chain for step in steps for chain in step]
    alone = {x.stages[0].root: x.stages[0] for x in chains if len(x.stages) == 1}
    last_readers = {x: stage for chain in chains for stage in chain.stages for x in stage.reads}
    heirs = {
        stage.root: old
        for old, stage in last_readers.items()
        if all(x in alone and x not in fixed for x in (old, stage.root))
        and old.type == stage.root.type
        and typical(old.type.size) * old.dtype.itemsize >= _LARGE * machine.cache_bytes
        and (alone[old].anchor or isinstance(old.op, ops.POINTWISE))
        and _may_overwrite(stage, old)
    }
    return {old: heir for heir, old in heirs.items()}


def _may_overwrite(stage: Stage, old: Node) -> bool:
    """Whether an element is read only for its own new value, or in an earlier pass over its row."""
    from_old = {old}
    for node in stage.nodes:
        if not from_old.isdisjoint(node.operands) and node not in stage.per_row:
            is_aligned = isinstance(node.op, (*ops.POINTWISE, ops.Reshape))
            if not is_aligned or node.type.size != old.type.size:
                return False
            from_old.add(node)
    return stage.anchor is None and stage.root in from_old


def _cannot_fail(stage: Stage) -> bool:
    """Weights may lie in a file that changes, and the commit cannot be tried again."""
    is_plain = all(isinstance(x.op, ops.Elementwise | ops.Cast | ops.View) for x in stage.nodes)
    return is_plain and not any(isinstance(x.op, ops.Constant | ops.WriteRows) for x in stage.reads)


def _pays(stage: Stage, olds: Mapping[Node, Node]) -> bool:
    """Its operands stay in the arena to the end, in place of its result."""
    kept = (x for x in stage.reads if not isinstance(x.op, ops.Source) and x not in olds)
    size = typical(stage.root.type.size)
    return sum(n for x in kept if (n := typical(x.type.size)) > 1) < 2 * size
