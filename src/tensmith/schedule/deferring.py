"""Finds the updates that can wait for the commit, and then overwrite their old values.

    run: new = w - rate * g    commit: w = new    ->    commit: w = w - rate * g

That spares the copy, and its place in the arena. A failed call still changes nothing, since only
work that cannot fail is deferred.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from tensmith.core.symbolic import typical
from tensmith.graph import ops
from tensmith.graph.ir import Graph, Node
from tensmith.schedule.chains import Chain
from tensmith.schedule.fusion import Stage

Step = tuple[Chain, ...]

_CANNOT_FAIL = (ops.Elementwise, ops.Cast, ops.View)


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
            and _pays(first, olds)
        )
        deferred += [step] * is_deferred
        for node in (x for stage in stages for x in stage.reads):
            readers[node].append(is_deferred)
    return deferred[::-1]


def _may_overwrite(stage: Stage, old: Node) -> bool:
    """Weights may lie in a file that changes, and the commit cannot be tried again."""
    from_old = {old}
    for node in stage.nodes:
        if not from_old.isdisjoint(node.operands):
            is_aligned = isinstance(node.op, (*ops.POINTWISE, ops.Reshape))
            if not is_aligned or node.type.size != old.type.size:
                return False
            from_old.add(node)
    return (
        len(from_old) > 1
        and all(isinstance(x.op, _CANNOT_FAIL) for x in stage.nodes)
        and not any(isinstance(x.op, ops.Constant | ops.WriteRows) for x in stage.reads)
    )


def _pays(stage: Stage, olds: Mapping[Node, Node]) -> bool:
    """Its operands stay in the arena to the end, in place of its result."""
    kept = (x for x in stage.reads if not isinstance(x.op, ops.Source) and x not in olds)
    size = typical(stage.root.type.size)
    return sum(n for x in kept if (n := typical(x.type.size)) > 1) < 2 * size
