"""`autodiff`, and what it tells of the graph of gradients that it makes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

from tensmith.builder.call_sites import CallSiteInfo
from tensmith.builder.checks import caller, expect, public
from tensmith.builder.graphs import Graph, Tensor, add_output
from tensmith.builder.records import CallOp, PseudoOp
from tensmith.builder.transforms.backward import copy_forward, gradients_of, zeros_like
from tensmith.core.dtypes import FLOATS, working
from tensmith.graph import ir, ops
from tensmith.graph.ir import Node, require
from tensmith.graph.rewrite import remove_dead_code


class ExpectedConnectionType(Enum):
    Fwd = "Fwd"  # a tensor of the forward graph
    FwdGrad = "FwdGrad"  # the gradient of one


@dataclass(frozen=True)
class ExpectedConnection:
    connection_type: ExpectedConnectionType
    fwd_tensor: Tensor


@dataclass(frozen=True)
class GradGraphInfo:
    graph: Graph
    forward_graph: Graph
    expected_inputs: tuple[ExpectedConnection, ...]  # first the gradients that are provided
    expected_outputs: tuple[ExpectedConnection, ...]

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(x.fwd_tensor for x in self.expected_inputs)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(x.fwd_tensor for x in self.expected_outputs)

    @public
    def inputs_dict(self, fwd_call_info: CallSiteInfo) -> dict[Tensor, Tensor]:
        """What the graph needs from a call of the forward one."""
        site = _site_of(self.forward_graph, fwd_call_info)
        return {
            own: site.as_called(x.fwd_tensor)
            for own, x in zip(self.graph.inputs, self.expected_inputs, strict=True)
            if x.connection_type is ExpectedConnectionType.Fwd
        }

    @public
    def fwd_graph_ins_to_grad_parent_outs(
        self, grad_call_info: CallSiteInfo
    ) -> dict[Tensor, Tensor]:
        return dict(zip(self.outputs, _site_of(self.graph, grad_call_info).outputs, strict=False))

    @public
    def fwd_parent_ins_to_grad_parent_outs(
        self, fwd_call_info: CallSiteInfo, grad_call_info: CallSiteInfo
    ) -> dict[Tensor, Tensor]:
        site = _site_of(self.forward_graph, fwd_call_info)
        found = self.fwd_graph_ins_to_grad_parent_outs(grad_call_info)
        gradients = {site.graph_to_parent(x): gradient for x, gradient in found.items()}
        require(len(gradients) == len(found), "a tensor was passed twice, and so has two gradients")
        return gradients


def _site_of(graph: Graph, site: Any) -> CallSiteInfo:
    checked = expect(site, CallSiteInfo, "the call")
    require(
        checked.called_graph is graph, f"it is a call of {checked.called_graph}, not of {graph}"
    )
    return checked


@public
def autodiff(
    graph: Graph,
    grads_provided: Iterable[Tensor] | None = None,
    grads_required: Iterable[Tensor] | None = None,
    called_graphs_grad_info: Mapping[Graph, GradGraphInfo] | None = None,
    return_all_grad_graphs: bool = False,
) -> Any:
    """By default from all outputs, to all inputs that those depend on."""
    expect(graph, Graph, "the graph")
    require(graph is not graph.ir.main_graph, "the main graph has no inputs to differentiate by")
    given = dict(called_graphs_grad_info or {})
    for other, info in given.items():
        is_own = isinstance(info, GradGraphInfo) and info.forward_graph is other
        require(is_own, f"what is given for {other} is not its own GradGraphInfo")
    info = _differentiate(graph, grads_provided, grads_required)
    if not return_all_grad_graphs:
        return info
    found = {graph: info}
    for other in _called_by(graph):
        found |= (
            {other: given[other]} if other in given else autodiff(other, None, None, given, True)
        )
    return found


def _called_by(graph: Graph) -> list[Graph]:
    calls = (x.op for x in graph._builder.nodes if isinstance(x.op, CallOp))
    bodies = {call.body for call in calls if call.count is None}
    return [x for x in graph.ir._graphs if x._sealed in bodies]


def _among(chosen: Iterable[Tensor] | None, tensors: tuple[Tensor, ...], role: str) -> list[int]:
    if chosen is None:
        return [n for n, x in enumerate(tensors) if working(x.dtype.dtype) in FLOATS]
    chosen = list(chosen)
    for x in chosen:
        require(x in tensors, f"{x} is not an {role} of the graph")
        require(working(x.dtype.dtype) in FLOATS, f"{x} has no gradient, for it is not of floats")
    return list(map(tensors.index, chosen))


def _differentiate(
    forward: Graph, provided: Iterable[Tensor] | None, required: Iterable[Tensor] | None
) -> GradGraphInfo:
    body, kinds = forward._sealed or forward._body(), ExpectedConnectionType
    ends, sources = (
        _among(provided, forward.outputs, "output"),
        _among(required, forward.inputs, "input"),
    )
    backward = Graph(forward.ir, f"{forward.name}_grad")
    g, stand_ins = backward._builder, dict[Node, Node]()  # each with the forward graph's node

    def stand_in(node: Node) -> Node:
        stand_ins[own := g.input("", node.dtype, node.shape)] = node
        return own

    seeds = [g.input("", body.outputs[n].dtype, body.outputs[n].shape) for n in ends]
    values = copy_forward(g, body, list(map(stand_in, body.inputs)), stand_in)
    g.origins = (caller("autodiff", backward.name),)
    pairs = [(values[body.outputs[n]], seed) for n, seed in zip(ends, seeds, strict=True)]
    found = gradients_of(g, pairs, [values[body.inputs[n]] for n in sources])
    gradients = [
        (n, x or zeros_like(g, body.inputs[n]))
        for n, x in zip(sources, found, strict=True)
        if x or required is not None
    ]
    effects = [x for x in g.nodes if isinstance(x.op, PseudoOp) and x.op.transfer_counts.most]
    roots = (*(x for _, x in gradients), *effects)
    g.nodes = list(remove_dead_code(ir.Graph(tuple(g.nodes), tuple(seeds), roots)).nodes)
    g.inputs = [x for x in g.nodes if isinstance(x.op, ops.Input)]
    inputs = [ExpectedConnection(kinds.FwdGrad, forward.outputs[n]) for n in ends]
    inputs += (
        ExpectedConnection(kinds.Fwd, _exposed(forward, stand_ins[x]))
        for x in g.inputs[len(ends) :]
    )
    outputs = [ExpectedConnection(kinds.FwdGrad, forward.inputs[n]) for n, _ in gradients]
    with backward:
        backward._inputs += map(_tensor_for, g.inputs, inputs)
        for (_, node), connection in zip(gradients, outputs, strict=True):
            add_output(_tensor_for(node, connection))
    return GradGraphInfo(backward, forward, tuple(inputs), tuple(outputs))


def _tensor_for(node: Node, connection: ExpectedConnection) -> Tensor:
    is_gradient, like = connection.connection_type.name == "FwdGrad", connection.fwd_tensor
    return Tensor(node, "Gradient___" * is_gradient + like.name).shaped_like(like)


def _exposed(graph: Graph, node: Node) -> Tensor:
    """An input, or an output that is added for what the graph has loaded from the host."""
    if node in graph._builder.inputs:
        return graph.inputs[graph._builder.inputs.index(node)]
    if node not in graph._output_nodes:
        require(
            graph._sealed is None, f"{graph} loads from the host: differentiate it before a call"
        )
        with graph:
            add_output(Tensor(node))
    return graph.outputs[graph._output_nodes.index(node)]
