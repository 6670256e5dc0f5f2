"""Groups nodes into stages. A stage stores one tensor, and computes the rest of itself on the fly.

Nodes are visited from last to first. One joins the stage of its readers if they are all in the
same stage and no element would be computed twice; otherwise it starts a stage. A view joins every
stage that reads it. Stages run in the order of their roots, unless an ordering edge says otherwise.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

from tensmith.core.shapes import Shape
from tensmith.graph import ops
from tensmith.graph.ir import Graph, Node, Op
from tensmith.schedule.layout import READ_FROM_MEMORY
from tensmith.schedule.naming import name_of
from tensmith.schedule.ordering import Precedence, data_keeps_order

# These have a kernel of their own, which takes the rest of the stage as its epilogue.
ANCHORS = (*ops.PACKED, ops.MatMul, ops.GroupedMatMul, ops.Pool, ops.Attention)

# These write their result piece by piece, so they are always a root.
_ASSEMBLERS = (
    ops.Concat,
    ops.Interleave,
    ops.Pad,
    ops.Scan,
    ops.Scatter,
    ops.Order,
    ops.Shuffle,
    ops.Fourier,
    ops.QuantizeGroups,
    ops.PagedAttention,
    *ops.LINEAR_ALGEBRA,
    *READ_FROM_MEMORY,
)
# Bounds the recursion of kernel building, and the C compiler's time for one function.
_DEPTH_LIMIT = 64


@dataclass(frozen=True)
class Rules:
    """What a target's kernels can take in. The defaults are a CPU's."""

    assemblers: tuple[type[Op], ...] = _ASSEMBLERS
    # Such a node costs so little that each stage that reads it computes it.
    is_free: Callable[[Node], bool] = lambda node: isinstance(node.op, ops.View)


_CPU = Rules()


@dataclass(frozen=True)
class Frame:
    """The rows that the reductions of a stage run over."""

    shape: Shape
    axes: tuple[int, ...]

    @property
    def reduced(self) -> Shape:
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(self.shape))


@dataclass(eq=False)
class Stage:
    root: Node
    nodes: list[Node] = field(default_factory=list)  # in graph order, so the root is last
    anchor: Node | None = None
    frame: Frame | None = None
    per_row: list[Node] = field(default_factory=list)  # reductions, and functions of them

    @property
    def name(self) -> str:
        return name_of(self.anchor, self.nodes, self.frame is not None)

    @property
    def reads(self) -> list[Node]:
        """The nodes outside the stage that it reads."""
        inside = set(self.nodes)
        operands = (x for node in self.nodes for x in node.operands if x not in inside)
        return list(dict.fromkeys(operands))


@dataclass(frozen=True)
class _Use:
    """How a stage gets from its root to one reading of a node."""

    stage: Stage
    depth: int = 0
    route: tuple[Node, ...] = ()  # the nodes on the way that rearrange elements, reshapes aside
    aligned: bool = True  # the node's n-th element is read for the root's n-th
    framed: bool = True  # the way has no view, so axes keep their meaning
    repeated: bool = False  # an element is read more than once
    in_memory: bool = False  # the reader needs an address

    def through(self, node: Node, position: int) -> "_Use":
        """The use of an operand that follows from this use of `node`."""
        op, operand = node.op, node.operands[position]
        use = replace(self, depth=self.depth + 1)
        grows = operand.type.size != node.type.size
        if isinstance(op, ops.POINTWISE):
            return replace(use, aligned=use.aligned and not grows, repeated=use.repeated or grows)
        if isinstance(op, ops.Reduce):
            return replace(use, aligned=False)
        if isinstance(op, ops.Reshape):
            return replace(use, framed=False)
        is_gather = isinstance(op, ops.Gather)
        spreads = grows and (is_gather or isinstance(op, ops.Broadcast))
        spreads |= isinstance(op, ops.MatrixOp) and position > 0  # for each strip of columns
        return replace(
            use,
            route=(*use.route, node),
            aligned=False,
            framed=False,
            repeated=use.repeated or spreads or isinstance(op, ops.Strided),
            in_memory=use.in_memory
            or isinstance(op, (*ANCHORS, ops.Shuffle, ops.PagedAttention))
            or (is_gather and position == 0),
        )


def fuse(
    graph: Graph, stored: Collection[Node], rules: Rules = _CPU
) -> tuple[list[Stage], Precedence[Stage]]:
    """The stages in an order that they can run in. Each node of `stored` is the root of one."""
    ordered = graph.ordered_nodes()
    frames, epilogues = _find_row_values(graph), _find_epilogues(graph, stored)
    joints = _find_joints(graph, frames)
    uses: defaultdict[Node, set[_Use]] = defaultdict(set)
    waiting: defaultdict[Node, set[Stage]] = defaultdict(set)  # for a node, without reading it
    stages, precedence = [], Precedence[Stage]()
    for node in reversed(graph.nodes):
        readings, followers = uses.pop(node, set()), waiting.pop(node, set())
        readers = {use.stage for use in readings}
        is_free = rules.is_free(node) and node not in stored
        if isinstance(node.op, ops.Source | ops.Result) or (is_free and not readings):
            for earlier in (*node.operands, *node.after):  # It is no work of its own.
                waiting[earlier] |= readers | followers
            continue
        fusible = node not in stored and all(use.depth < _DEPTH_LIMIT for use in readings)
        if not (fusible and is_free and node not in ordered):
            joins = fusible and _may_join(node, readings, frames, epilogues, rules)
            joins = joins and (node not in joints or _has_room(joints[node], readings))
            if not (joins and _is_on_time(node, next(iter(readers)), followers, precedence)):
                stages.append(Stage(node))
                readings = {_Use(stages[-1])}
            precedence.add(next(iter(readings)).stage, readers | followers)
        for stage in {use.stage for use in readings}:
            stage.nodes.append(node)
            if isinstance(node.op, ANCHORS):
                stage.anchor = node
            if node in frames and not is_free and _sets_frame(node, readings):
                stage.frame = frames[node]
                stage.per_row.append(node)
                readings = {replace(use, repeated=False) for use in readings}
            for earlier in node.after:
                waiting[earlier].add(stage)
        for number, operand in enumerate(node.operands):
            uses[operand].update(use.through(node, number) for use in readings)
    for stage in stages:
        stage.nodes.reverse()
        stage.per_row.reverse()
    return precedence.arrange(stages[::-1]), precedence


def _is_on_time(
    node: Node, stage: Stage, followers: set[Stage], precedence: Precedence[Stage]
) -> bool:
    """Whether what must follow a node still can, if the node is computed in this stage."""
    if stage in followers and not data_keeps_order(node, stage.nodes[::-1]):
        return False
    return not precedence.leads(followers - {stage}, stage)


def _sets_frame(node: Node, readings: set[_Use]) -> bool:
    """Whether a node with one value for each row has to be computed row by row."""
    return isinstance(node.op, ops.Reduce) or any(use.repeated for use in readings)


def _may_join(
    node: Node, readings: set[_Use], frames: dict[Node, Frame], epilogues: set[Node], rules: Rules
) -> bool:
    if len({(use.stage, use.route) for use in readings}) != 1:
        return False
    stage = next(iter(readings)).stage
    if rules.is_free(node):
        return True
    if isinstance(node.op, rules.assemblers) or any(use.in_memory for use in readings):
        return False
    if node in frames and _sets_frame(node, readings):
        return _has_room(frames[node], readings)
    if isinstance(node.op, ANCHORS) or node in epilogues:
        is_vacant = stage.anchor is None and stage.frame is None
        return is_vacant and all(use.aligned for use in readings)
    return not any(use.repeated for use in readings)


def _has_room(frame: Frame, readings: set[_Use]) -> bool:
    """Whether the stage of these readings can run over such rows."""
    stage = next(iter(readings)).stage
    return (
        stage.anchor is None
        and stage.frame in (None, frame)
        and stage.root.shape in (frame.shape, frame.reduced)
        and all(use.framed for use in readings)
    )


def _find_row_values(graph: Graph) -> dict[Node, Frame]:
    """Reductions, and what is computed from them with still one value for each row."""
    frames = {}
    for node in graph.nodes:
        if isinstance(node.op, ops.Reduce):
            frames[node] = Frame(node.operands[0].shape, node.op.axes)
        elif isinstance(node.op, ops.POINTWISE):
            for operand in node.operands:
                if operand in frames and operand.shape == node.shape:
                    frames[node] = frames[operand]
    return frames


def _find_joints(graph: Graph, frames: dict[Node, Frame]) -> dict[Node, Frame]:
    """The nodes in which several reductions of a row meet, as in a variance or at a norm's end.

    One stays with its reductions. Fused into a reader elsewhere, it would leave each a stage.
    """
    passes: Counter[Node] = Counter()
    joints = {}
    for node in graph.nodes:
        if isinstance(node.op, (*ops.POINTWISE, ops.Reduce)):
            passes[node] = max(passes[x] for x in node.operands) + isinstance(node.op, ops.Reduce)
        if isinstance(node.op, ops.POINTWISE):
            values = [x for x in dict.fromkeys(node.operands) if x in frames]
            for x in values:
                meets = node in frames and len(values) > 1
                if meets or (passes[x] > 1 and frames[x].shape == node.shape):
                    joints[node] = frames.get(node, frames[x])
    return joints


def _find_epilogues(graph: Graph, stored: Collection[Node]) -> set[Node]:
    """The nodes that are better computed as an anchor writes than as the next stage reads."""
    users = graph.users()
    followers = (*ops.POINTWISE, ops.Reshape)
    epilogues: set[Node] = set()
    for node in graph.nodes:
        is_end = node in stored or isinstance(node.op, ops.Quantize)  # which is there to be stored
        if (isinstance(node.op, ANCHORS) or node in epilogues) and not is_end:
            size = node.type.size
            if all(isinstance(x.op, followers) and x.type.size == size for x in users[node]):
                epilogues.update(users[node])
    return epilogues
