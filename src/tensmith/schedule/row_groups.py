"""Joins stages that work along the same rows, such as a layer norm and what quantises it.

A task takes a few rows through all the stages, so each finds its input in the first cache, and the
threads meet once. Every stage's tensor is still stored whole.
"""

from collections.abc import Mapping, Sequence

from tensmith.core.symbolic import typical
from tensmith.graph import ops
from tensmith.graph.ir import Node
from tensmith.schedule.chains import Chain
from tensmith.schedule.fusion import Stage
from tensmith.schedule.layout import Layout
from tensmith.schedule.ordering import data_keeps_order

_SHORTEST_ROW, _LONGEST_ROW = 16, 1 << 13  # worth vectors, and not worth sharing out


class RowGroup(Chain):
    @property
    def name(self) -> str:
        names = [stage.name for stage in self.stages]
        return "quantize" if "quantize" in names else "reduce"

    @property
    def rings(self) -> dict[Node, int]:
        return {}


def group_rows(chains: Sequence[Chain], layouts: Mapping[Node, Layout]) -> list[Chain]:
    runs: list[list[Chain]] = []
    earlier: list[Stage] = []  # the stages of the last run, if others may join them
    for chain in chains:
        fits = len(chain.stages) == 1 and _works_along_rows(chain.stages[0], layouts)
        if not (fits and earlier and _continues(chain.stages[0], earlier)):
            runs.append([])
            earlier = []
        runs[-1].append(chain)
        earlier += chain.stages * fits
    result: list[Chain] = []
    for run in runs:
        stages = tuple(stage for chain in run for stage in chain.stages)
        result += [RowGroup(stages)] if len(run) > 1 and any(s.frame for s in stages) else run
    return result


def _works_along_rows(stage: Stage, layouts: Mapping[Node, Layout]) -> bool:
    root, frame = stage.root, stage.frame
    if stage.anchor or not isinstance(root.op, (*ops.POINTWISE, ops.Reduce)) or not root.rank:
        return False
    last = root.rank - 1
    length = typical((frame.shape if frame else root.shape)[last])
    data = [root, *(x.operands[0] for x in stage.per_row if isinstance(x.op, ops.Reduce))]
    return (
        root.type.size != 0
        and (frame is None or frame.axes == (last,))
        and (length == 1 or _SHORTEST_ROW <= length <= _LONGEST_ROW)
        and all(x.shape[last] == 1 or layouts[x].order[-1] == last for x in data)
    )


def _continues(stage: Stage, earlier: Sequence[Stage]) -> bool:
    """Whether a row of the stage needs some of the earlier ones, and only that row of them."""
    rows, reached = stage.root.shape[:-1], {other.root for other in earlier}
    if rows != earlier[0].root.shape[:-1]:
        return False
    for node in stage.nodes:
        if not reached.isdisjoint(node.operands):
            if not isinstance(node.op, (*ops.POINTWISE, ops.Reduce)) or node.shape[:-1] != rows:
                return False
            reached.add(node)
    nodes = [node for other in (*earlier, stage) for node in other.nodes]
    awaited = {x for node in stage.nodes for x in node.after}.intersection(nodes)
    return stage.root in reached and all(data_keeps_order(x, nodes) for x in awaited)
