"""Traces below torch.export, with PyTorch's private tracers: one call, or a backward pass."""

import copy
import functools
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd import functional_utils
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._higher_order_ops import effects, wrap
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.export import ExportedProgram, _trace, exported_program
from torch.fx._lazy_graph_module import _LazyGraphModule, _use_lazy_graph_module
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import (
    DimDynamic,
    ShapeEnv,
    StatelessSymbolicContext,
    free_unbacked_symbols,
)

from tensmith.frontends.torch.internals import as_if_exporting, tree_map_only

_FUNCTIONALIZE = torch._C.DispatchKeySet(torch._C.DispatchKey.Functionalize)


def with_graph(program: ExportedProgram, graph: fx.Graph | None = None) -> ExportedProgram:
    """A copy that shares the weights, with another graph or else a copy of its own to edit.

    The graph has the same inputs and outputs, and gets its code when it is run.
    """
    changed = copy.copy(program)
    if graph is None:
        changed._graph_module = copy.deepcopy(program.graph_module)
    else:
        changed._graph_module = _LazyGraphModule(nn.Module(), graph)
    return changed


def split_decompositions(table: dict[Any, Any]) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """What becomes of each composite operator, which may be to stay whole, and the rest."""
    composite, rest = exported_program._split_decomp_table_to_cia_and_python_decomp(table)
    return composite, rest


@contextmanager
def as_in_run_decompositions(composite: dict[Any, Callable[..., Any]]) -> Iterator[None]:
    with (
        exported_program._override_composite_implicit_decomp(composite),
        _trace._ignore_backend_decomps(),
        as_if_exporting(),
        enable_python_dispatcher(),
    ):
        yield


def trace_call(
    function: Callable[[list[Any]], Any],
    mode: FakeTensorMode,
    fakes: list[Any],
    table: dict[Any, Callable[..., Any]],
) -> tuple[fx.Graph, list[int]]:
    """A functional graph of it, and the places of the arguments that it writes to."""
    changed: list[int] = []

    with mode:
        # New objects, for the tracer takes one that comes twice for one value.
        fakes = tree_map_only(Tensor, lambda x: x.detach().requires_grad_(x.requires_grad), fakes)
        with FunctionalTensorMode(export=True), _use_lazy_graph_module(True):
            module = make_fx(lambda *xs: _functionally(function, xs, changed)[0], table)(*fakes)
    return module.graph, changed


def _functionally(
    function: Callable[[list[Any]], Any], inputs: Sequence[Any], changed: list[int]
) -> tuple[Any, list[Tensor]]:
    """Its result, and new values for the inputs that it writes to, which go into `changed`."""
    utilities: Any = functional_utils
    with torch._C._ExcludeDispatchKeyGuard(_FUNCTIONALIZE):
        wrapped = list(map(utilities.to_fun, inputs))
        result = function(wrapped)
        changed[:] = (n for n, x in enumerate(wrapped) if utilities.has_data_mutation(x))
        result, values = tree_map_only(
            Tensor, utilities.from_fun, (result, [wrapped[n] for n in changed])
        )
        return result, values


def is_plain_fake(value: object) -> bool:
    return type(value) is FakeTensor and value.layout is torch.strided


def without_value(fake: Any) -> Any:
    """The tracer knows the value of a fake one that stands for a literal, and would build it in."""
    if fake.constant is None:
        return fake
    with fake.fake_mode:
        return torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device=fake.device)


def is_ordinary_operator(target: object) -> bool:
    """Whether it has no effect but on the elements of its arguments."""
    if not isinstance(target, OpOverload) or effects._get_effect(target):
        return False
    return torch.Tag.inplace_view not in target.tags or target is torch.ops.aten.detach_.default


def inside_idle_scope(node: fx.Node) -> Sequence[Any]:
    """The body and the operands of a `no_grad` block, or of one that turns autocast off."""
    if node.target is wrap.wrap_with_set_grad_enabled and not node.args[0]:
        return node.args[1:]
    return node.args[4:] if node.target is wrap.wrap_with_autocast and not node.args[2] else ()


def has_met_data(mode: FakeTensorMode) -> bool:
    """Whether a size or a number has come from the data, even one since assumed to be constant."""
    if (environment := mode.shape_env) is None:
        return False
    symbols = free_unbacked_symbols(list(environment.var_to_range))
    return bool(symbols) or any(environment.deferred_runtime_asserts.values())


def symbolic_inputs(
    tensors: Iterable[Tensor], dynamic: Iterable[Collection[int]]
) -> tuple[FakeTensorMode, list[Tensor]]:
    """Fake ones, each with a symbol for these axes."""
    mode, fakes = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True), list[Tensor]()
    for x, axes in zip(tensors, dynamic, strict=True):
        kinds = [DimDynamic.DYNAMIC if n in axes else DimDynamic.STATIC for n in range(x.ndim)]
        context: Any = StatelessSymbolicContext(dynamic_sizes=kinds)
        fakes.append(
            mode.from_tensor(x, static_shapes=not axes, symbolic_context=context if axes else None)
        )
    return mode, fakes


def trace_below_autograd(
    function: Callable[[list[Tensor]], list[Tensor]],
    mode: FakeTensorMode,
    fakes: list[Tensor],
    table: dict[Any, Callable[..., Any]],
) -> tuple[fx.GraphModule, list[int]]:
    """As AOTAutograd does, so that the graph has the backward passes that the function runs.

    The graph is functional. After the results, it gives the new value of each input in the list.
    """
    changed: list[int] = []

    def functional(*inputs: Tensor) -> list[Tensor]:
        with FunctionalTensorMode():
            results, values = _functionally(function, inputs, changed)
        return [*results, *values]

    with mode, enable_python_dispatcher(), as_if_exporting(), fx.traceback.preserve_node_meta():
        module = make_fx(functional, table, _allow_non_fake_inputs=True)(*fakes)
    module.graph.eliminate_dead_code()
    module.recompile()
    return module, changed


def through_aot_autograd(
    graph: fx.GraphModule,
    inputs: Sequence[Any],
    make_part: Callable[..., Any],
    table: dict[Any, Callable[..., Any]],
) -> Callable[..., Any]:
    """`make_part` gets a graph and, unless it is a backward one, how many results a user sees.

    What it gives takes the arguments in one list, which it may empty.
    """
    visible = sys.maxsize

    def partition(*given: Any, num_fwd_outputs: int, **more: Any) -> Any:
        nonlocal visible
        visible = num_fwd_outputs
        return min_cut_rematerialization_partition(*given, num_fwd_outputs=visible, **more)

    def boxed(is_forward: bool, part: fx.GraphModule, _: Any) -> Any:
        run = make_part(part, visible if is_forward else None)
        run._boxed_call = True
        return run

    compiled: Callable[..., Any] = aot_autograd(
        fw_compiler=functools.partial(boxed, True),
        bw_compiler=functools.partial(boxed, False),
        partition_fn=partition,
        decompositions=table,
    )(graph, inputs)
    return compiled
