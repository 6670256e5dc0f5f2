"""Transfers, calls, loops and branches."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from tensmith.builder.call_sites import CallSiteInfo
from tensmith.builder.checks import expect, integer
from tensmith.builder.data import constant
from tensmith.builder.graphs import Graph, Tensor, current_graph, read, recorder, write
from tensmith.builder.operation import operation
from tensmith.builder.records import (
    CallOp,
    DeviceToHostStream,
    HostToDeviceStream,
    IfOp,
    RecordedGraph,
    Stream,
    TransferOp,
    spec_of,
    type_of,
)
from tensmith.core.dtypes import BOOL
from tensmith.graph import ops
from tensmith.graph.ir import IllTyped, Node, require

__all__ = [
    "CallSiteInfo", "call", "call_with_info", "conditional", "conditional_with_info", "host_load",
    "host_store", "remote_load", "remote_load_", "remote_store", "repeat", "repeat_with_info",
]  # fmt: skip

Arguments = Mapping[Tensor, Tensor] | None


def _transfer(stream: Any, kind: type[Stream]) -> TransferOp:
    expect(stream, kind, "the stream")
    require(stream in current_graph().ir._streams, f"{stream} belongs to another Ir")
    return TransferOp(stream)


@operation
def host_load(h2d_stream: HostToDeviceStream, name: str | None = None) -> Tensor:
    """The next transfer of a stream."""
    return Tensor(recorder().add(_transfer(h2d_stream, HostToDeviceStream)), name)


@operation
def host_store(d2h_stream: DeviceToHostStream, t: Tensor) -> None:
    """Makes a tensor's present value the next transfer of a stream."""
    op, value = _transfer(d2h_stream, DeviceToHostStream), read(t)
    require(t.spec == d2h_stream.spec, f"{d2h_stream} takes {d2h_stream.spec}")
    recorder().add(op, value)


@operation
def remote_load(*args: Any, **kwargs: Any) -> NoReturn:
    raise IllTyped("there are no remote buffers: use a variable, with ops.dynamic_slice")


remote_load_ = remote_store = remote_load


@operation
def call(graph: Graph, *inputs: Any, inputs_dict: Arguments = None) -> tuple[Tensor, ...]:
    """Inputs are given by position, or in a dict from the graph's own input tensors."""
    return _call(graph, None, inputs, inputs_dict).outputs


@operation
def call_with_info(
    graph: Graph, *inputs: Any, inputs_dict: Arguments = None, check_inputs: bool = True
) -> CallSiteInfo:
    return _call(graph, None, inputs, inputs_dict)


@operation
def repeat(
    graph: Graph, repeat_count: int, *inputs: Any, inputs_dict: Arguments = None
) -> tuple[Tensor, ...]:
    """A loop that feeds the graph's N outputs back as its first N inputs."""
    return repeat_with_info(graph, repeat_count, *inputs, inputs_dict=inputs_dict).outputs


@operation
def repeat_with_info(
    graph: Graph,
    repeat_count: int,
    *inputs: Any,
    inputs_dict: Arguments = None,
    check_inputs: bool = True,
) -> CallSiteInfo:
    return _call(graph, integer(repeat_count, "repeat_count", 0), inputs, inputs_dict)


def _call(graph: Graph, count: int | None, inputs: Any, named: Arguments) -> CallSiteInfo:
    body, arguments = _bind(graph, inputs, named)
    changed = set(body.changed)
    if count is not None:
        gives, takes = ([spec_of(x.type) for x in xs] for xs in (body.outputs, body.inputs))
        require(
            gives == takes[: len(gives)],
            f"the outputs of {graph}, ({_listed(gives)}), must be like its first inputs, "
            f"({_listed(takes)})",
        )
        changed |= {n for n, output in enumerate(body.outputs) if output is not body.inputs[n]}
    updated = _by_reference(graph, arguments, changed)
    before = {x: Tensor(read(x), x.name).shaped_like(x) for x in arguments}
    node = recorder().add(CallOp(body, count), *(before[x]._node for x in arguments))
    graph._sealed = body
    outputs = _results(node, graph, {n: arguments[n] for n in updated})
    versions = {x: x._base._node for x in arguments}

    def modify(tensor: Tensor) -> None:
        if (number := arguments.index(tensor)) in changed - set(updated):
            _refuse_aliases([tensor], arguments)
            is_next = versions[tensor] is tensor._base._node and current_graph() is tensor._graph
            require(is_next, f"{tensor} has changed since the call")
            _results(node, graph, {number: tensor})
            updated.append(number)

    return CallSiteInfo({graph: arguments}, outputs, before, modify)


@operation
def conditional(*args: Any, **kwargs: Any) -> list[Tensor]:
    return list(conditional_with_info(*args, **kwargs).outputs)


@operation
def conditional_with_info(
    cond: Tensor,
    then_branch: Graph,
    else_branch: Graph,
    then_inputs: Any = None,
    else_inputs: Any = None,
    then_inputs_dict: Arguments = None,
    else_inputs_dict: Arguments = None,
    check_inputs: bool = True,
) -> CallSiteInfo:
    """Runs one of two graphs, whose outputs must have the same shapes and types."""
    g, flag, graphs = recorder(), read(cond, "the condition"), (then_branch, else_branch)
    require(flag.dtype == BOOL and flag.type.size == 1, "the condition must be one bool")
    then, then_arguments = _bind(then_branch, then_inputs, then_inputs_dict)
    otherwise, else_arguments = _bind(else_branch, else_inputs, else_inputs_dict)
    first, second = (_listed(spec_of(x.type) for x in body.outputs) for body in (then, otherwise))
    require(first == second, f"{then_branch} gives ({first}), but {else_branch} gives ({second})")
    tensors = list(dict.fromkeys([*then_arguments, *else_arguments]))
    numbers, changed = [], []
    for graph, body, arguments in zip(
        graphs, (then, otherwise), (then_arguments, else_arguments), strict=True
    ):
        numbers.append(tuple(map(tensors.index, arguments)))
        changed.append({numbers[-1][n]: n for n in _by_reference(graph, arguments, body.changed)})
    choice = IfOp((then, otherwise), tuple(numbers), tuple(changed))
    updated = [tensors[n] for n in choice.all_changed]
    _refuse_aliases(updated, updated)
    before = {x: Tensor(read(x), x.name) for x in tensors}
    node = g.add(choice, g.reshape(flag, ()), *(x._node for x in before.values()))
    then_branch._sealed, else_branch._sealed = then, otherwise
    outputs = _results(node, then_branch, dict(enumerate(updated)))

    def modify(tensor: Tensor) -> None:
        require(tensor in updated, "for a branch to change a tensor, annotate it as TensorByRef")

    given = {then_branch: then_arguments, else_branch: else_arguments}
    return CallSiteInfo(given, outputs, before, modify)


def _results(node: Node, graph: Graph, updated: Mapping[int, Tensor]) -> list[Tensor]:
    """A call's outputs. The tensors that it has `updated` take the results that follow those."""
    g, outputs = recorder(), graph.outputs
    for number, tensor in updated.items():
        write(tensor, g.add(ops.Result(len(outputs) + number, type_of(tensor.spec)), node))
    results = (g.add(ops.Result(n, type_of(x.spec)), node) for n, x in enumerate(outputs))
    return [Tensor(x).shaped_like(own) for x, own in zip(results, outputs, strict=True)]


def _listed(specs: Iterable[object]) -> str:
    return ", ".join(map(str, specs))


def _bind(graph: Graph, inputs: Any, named: Arguments) -> tuple[RecordedGraph, list[Tensor]]:
    """A graph's body, and the caller's tensor for each of its inputs."""
    own = current_graph()
    expect(graph, Graph, "the graph")
    require(graph.ir is own.ir, f"{graph} belongs to another Ir")
    require(graph not in (own, own.ir.main_graph), f"{graph} cannot be called from {own}")
    listed, count = _flattened(inputs), len(graph.inputs)
    require(len(listed) <= count, f"{graph} takes {count} inputs, got {len(listed)}")
    require(isinstance(named, Mapping | None), "inputs by name must be a dict of tensors")
    given = dict(zip(graph.inputs, listed, strict=False))
    for parameter, argument in (named or {}).items():
        require(parameter in graph.inputs, f"{parameter!r} is not an input of {graph}")
        require(parameter not in given, f"{parameter!r} is given twice")
        given[parameter] = argument
    arguments = []
    for parameter in graph.inputs:
        what = f"input {parameter.name!r} of {graph}"
        require(parameter in given, f"nothing is given for {what}")
        argument = given[parameter]
        if isinstance(argument, int | float | np.ndarray):
            argument = constant(argument, parameter.dtype)
        read(argument, what)
        require(argument.spec == parameter.spec, f"{what} is {parameter.spec}, got {argument}")
        arguments.append(argument)
    return graph._sealed or graph._body(), arguments


def _flattened(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in _flattened(item)]
    return [] if value is None else [value]


def _by_reference(graph: Graph, arguments: Sequence[Tensor], changed: Iterable[int]) -> list[int]:
    """The numbers of the arguments that the caller sees changed."""
    numbers = [n for n in sorted(changed) if graph.inputs[n] in graph._by_reference]
    _refuse_aliases([arguments[n] for n in numbers], arguments)
    return numbers


def _refuse_aliases(changed: Sequence[Tensor], arguments: Sequence[Tensor]) -> None:
    for base in (tensor._base for tensor in changed):
        require(not base._is_constant, f"{base} is a constant, and cannot be changed")
        is_alone = sum(other._base is base for other in arguments) == 1
        require(is_alone, f"{base} is changed by reference, so it may be passed only once")
