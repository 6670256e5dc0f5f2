"""Control dependencies in an FX graph, in the form that PyTorch gives them.

A node that must follow others is replaced by `control_deps(others, subgraph, *operands)`, whose
subgraph holds the node itself.
"""

from collections.abc import Iterable, Mapping
from graphlib import CycleError, TopologicalSorter

from torch import fx

from tensmith.errors import TensmithError
from tensmith.frontends.torch import internals
from tensmith.frontends.torch.examples import evaluate
from tensmith.schedule.ordering import Precedence


def preserve_node_ordering(
    graph: fx.Graph,
    additional_deps_map: Mapping[fx.Node, Iterable[fx.Node] | fx.Node],
    verbose: bool = False,
) -> None:
    """Makes each key run after the nodes that it maps to, though it does not read them.

    Call it from a custom pass. Each key is replaced by a `control_deps` node of the same name.
    `verbose` prints each key with the nodes that it now follows.
    """
    if not isinstance(graph, fx.Graph) or graph.owning_module is None:
        raise TensmithError("preserve_node_ordering needs a torch.fx.Graph with an owning_module")
    if not isinstance(additional_deps_map, Mapping):
        raise TensmithError(
            "preserve_node_ordering needs a dict from each node to the nodes that it must follow, "
            f"got {type(additional_deps_map).__name__}"
        )
    position = {node: number for number, node in enumerate(graph.nodes)}
    edges = {}
    for node, earlier in additional_deps_map.items():
        listed = list(earlier) if isinstance(earlier, Iterable) else [earlier]
        for end in (node, *listed):
            if not isinstance(end, fx.Node) or end not in position:
                raise TensmithError(f"{end!r} is not a node of this graph, or no longer is")
        if node.op != "call_function":
            raise TensmithError(f"{node.name} cannot be ordered: it is a {node.op}, not a call")
        edges[node] = sorted(set(listed), key=position.__getitem__)
    arrange(graph, edges)
    if verbose:
        for node, listed in edges.items():
            print(f"{node.name} runs after {', '.join(x.name for x in listed) or 'its arguments'}")
    for node in graph.nodes:
        if "val" not in node.meta and node.op != "output":
            evaluate(node)
    internals.control_dependencies.preserve_node_ordering(graph, edges)  # type: ignore[arg-type]


def is_wrapper(node: fx.Node) -> bool:
    return node.target is internals.control_dependencies.control_deps


def arrange(graph: fx.Graph, edges: Mapping[fx.Node, Iterable[fx.Node]]) -> None:
    """Moves each node behind its arguments and what `edges` maps it to. A cycle moves nothing."""
    *nodes, output = graph.nodes
    needs = {node: [*node.all_input_nodes, *edges.get(node, ())] for node in nodes}
    needs[output] = nodes
    try:
        TopologicalSorter(needs).prepare()
    except CycleError as error:
        cycle = " before ".join(node.name for node in error.args[1])
        raise TensmithError(f"the ordering has a cycle: {cycle}") from None
    precedence = Precedence[fx.Node]()
    for node, earlier in needs.items():
        for other in earlier:
            precedence.add(other, [node])
    order = precedence.arrange(list(needs))
    for node in order[:-1] if order != list(needs) else ():
        output.prepend(node)
