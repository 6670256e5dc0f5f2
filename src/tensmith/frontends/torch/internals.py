"""Every use of PyTorch's private names, so that a new release of it changes one file."""

import copy
import functools
import logging
import operator
import re
import sys
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeAlias

import torch
import torch.ao.quantization.fx._decomposed  # which defines PT2E's operators
from torch import Tensor, UntypedStorage, fx, nn
from torch._decomp import get_decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import UserError
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._export.utils import _compiling_state_context
from torch._functorch._aot_autograd import functional_utils
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._higher_order_ops import effects, wrap
from torch._inductor.fx_passes import control_dependencies as control_dependencies
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.export import ExportedProgram, _trace, exported_program
from torch.export.dynamic_shapes import _DimHint
from torch.fx._lazy_graph_module import _LazyGraphModule, _use_lazy_graph_module
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import (
    DimDynamic,
    GuardOnDataDependentSymNode,
    ShapeEnv,
    StatelessSymbolicContext,
    free_unbacked_symbols,
)
from torch.nn.utils.stateless import _reparametrize_module
from torch.overrides import _get_current_function_mode_stack
from torch.utils import _pytree
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode_stack,
)

Operator: TypeAlias = OpOverload

ExportRefusal = UserError
NeedsData = GuardOnDataDependentSymNode
DispatchMode: TypeAlias = TorchDispatchMode
symbolic_root = torch._sym_sqrt  # type: ignore[attr-defined]
assume: Callable[[Any], None] = torch._check  # tells the tracer a fact about sizes
insist: Callable[[Tensor, str], None] = torch._assert_async  # which a call checks as it runs
unseen_by_modes = torch._C._DisableTorchDispatch
unseen_by_overrides = torch._C.DisableTorchFunction
as_if_exporting: Callable[[], AbstractContextManager[None]] = _compiling_state_context
fused_encoder_layer = torch._transformer_encoder_layer_fwd
check_linalg_errors = torch.ops.aten._linalg_check_errors.default
pad_sequence = torch._C._nn.pad_sequence  # what the public one calls
tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only

_FUNCTIONALIZE = torch._C.DispatchKeySet(torch._C.DispatchKey.Functionalize)

# Where a module keeps its parameters, its buffers and its children.
REGISTRIES = ("_parameters", "_buffers", "_modules")
_FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_HOOKS = (
    *(*_FORWARD_HOOKS, "_backward_hooks", "_backward_pre_hooks"),
    *("_forward_hooks_with_kwargs", "_forward_pre_hooks_with_kwargs"),
    "_forward_hooks_always_called",
)
# A recurrent layer's copies of its parameters, which it refreshes when it sees fake tensors.
RECURRENT_CACHES = ("_flat_weights", "_flat_weight_refs")
CAN_REALLOCATE = hasattr(UntypedStorage, "_swap_data_ptr_")

is_copy_on_write: Callable[[Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]
base_of: Callable[[Tensor], Tensor | None] = operator.attrgetter("_base")
# Counts a tensor's changes in place. An inference tensor has no count.
version_of: Callable[[Tensor], int] = operator.attrgetter("_version")


def is_traced(tensor: Tensor) -> bool:
    """Whether it is a fake or functional tensor, as while a model is being exported."""
    return isinstance(tensor, FakeTensor | FunctionalTensor)


def recurrent_weights(layer: nn.RNNBase) -> list[Any]:
    layer._update_flat_weights()
    return list(layer._flat_weights)


def own_tensors(module: nn.Module) -> list[Tensor]:
    own = vars(module)
    tables = (own.get(name, {}) for name in REGISTRIES[:2])
    return [x for table in tables for x in table.values() if x is not None]


def idle_tables(module: nn.Module) -> list[dict[Any, Any]]:
    """A module's empty hook dicts that cannot matter unless a forward hook table changes."""
    tables = {k: v for k, v in vars(module).items() if k in _HOOKS and type(v) is OrderedDict}
    others = [table for name, table in tables.items() if name not in _FORWARD_HOOKS]
    return [table for table in (*others, *map(vars, tables.values())) if not table]


@contextmanager
def global_hooks_skipping_wrappers() -> Iterator[None]:
    """Keeps global module hooks off the wrappers that tracing puts around the model."""

    def filtered(hook: Callable[..., Any]) -> Callable[..., Any]:
        def run(module: nn.Module, *args: Any) -> Any:
            is_wrapper = type(module).__module__.startswith(("torch.export.", "tensmith."))
            return None if is_wrapper else hook(module, *args)

        return functools.update_wrapper(run, hook, assigned=(), updated=())

    tables = nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks
    hooks = [(table, key, hook) for table in tables for key, hook in table.items()]
    for table, key, hook in hooks:
        table[key] = filtered(hook)
    try:
        yield
    finally:
        for table, key, hook in hooks:
            table.update({key: hook} if key in table else {})


def buffers_of(module: nn.Module) -> dict[str, Any]:
    return vars(module).get("_buffers", {})  # type: ignore[no-any-return]


def open_container(value: object) -> tuple[list[Any], list[Any] | None, Any] | None:
    """The children, their keys and the context of a container that is registered with PyTorch."""
    entry = _pytree.SUPPORTED_NODES.get(type(value))
    if entry is None:
        return None
    children, context = entry.flatten_fn(value)
    paths = entry.flatten_with_keys_fn(value)[0] if entry.flatten_with_keys_fn else []
    keys = [getattr(path, "key", getattr(path, "name", None)) for path, _ in paths]
    return (
        list(children),
        keys if len(keys) == len(children) and None not in keys else None,
        context,
    )


def close_container(kind: type, children: Iterable[Any], context: Any) -> Any:
    return _pytree.SUPPORTED_NODES[kind].unflatten_fn(children, context)


def named_arguments(node: fx.Node) -> dict[str, Any]:
    """Every argument of a call of an ATen operator, defaults included, in the schema's order."""
    assert isinstance(node.target, OpOverload)
    return {
        formal.name: node.args[position]
        if position < len(node.args)
        else node.kwargs.get(formal.name, formal.default_value)
        for position, formal in enumerate(node.target._schema.arguments)
    }


def further_decompositions(*names: str) -> dict[Any, Callable[..., Any]]:
    """The decompositions of these operators, which export's own table leaves out."""
    return dict(get_decompositions([getattr(torch.ops.aten, name) for name in names]))


def with_own_graph(program: ExportedProgram) -> ExportedProgram:
    """A copy whose graph may be edited. It shares the weights."""
    private = copy.copy(program)
    private._graph_module = copy.deepcopy(program.graph_module)
    return private


def with_graph(program: ExportedProgram, graph: fx.Graph) -> ExportedProgram:
    """With another graph of the same inputs and outputs, which gets its code when it is run."""
    changed = copy.copy(program)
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


def expression_of(number: Any) -> Any:
    """The sympy expression behind a symbolic number."""
    return number.node.expr


def depends_on_data(*numbers: object) -> bool:
    """Whether any is a traced integer with an unbacked symbol."""
    return any(isinstance(x, torch.SymInt) and free_unbacked_symbols(x) for x in numbers)


def hint_of(size: Any) -> int:
    """The value that a symbolic size had in the example."""
    return int(size.node.hint or max(2, bounds_of(size)[0]))


def bounds_of(size: Any) -> tuple[Any, Any]:
    known = size.node.shape_env.bound_sympy(size.node.expr)
    return known.lower, known.upper


def upper_bounds_of(size: Any) -> list[Any]:
    """The expressions that the model has asserted an unbacked symbol not to exceed."""
    environment, symbol = size.node.shape_env, size.node.expr
    facts = (x.expr for group in environment.deferred_runtime_asserts.values() for x in group)
    return [environment.replace(x.gts) for x in facts if getattr(x, "lts", None) == symbol]


def guards_beside(size: Any) -> list[Any]:
    """All the guards of the shape environment that this size belongs to."""
    environment = size.node.shape_env
    deferred = environment.deferred_runtime_asserts.get(None, [])
    return [environment.replace(guard.expr) for guard in (*environment.guards, *deferred)]


def kind_of_hint(dim: object) -> str | None:
    """AUTO, DYNAMIC or STATIC, for `Dim.AUTO` and its like."""
    return dim.type.name if isinstance(dim, _DimHint) else None


@contextmanager
def without_effect_token(operator: Operator) -> Iterator[None]:
    """Leaves an operator to its decomposition. Export would wrap it whole, and fail in a branch."""
    effect = effects._get_effect(operator)
    effects._register_effectful_op(operator, None)
    try:
        yield
    finally:
        effects._register_effectful_op(operator, effect)


@contextmanager
def quiet_tracer() -> Iterator[None]:
    """Silences the errors that PyTorch logs, with a traceback, before it raises them."""
    names = ("torch._subclasses.fake_tensor", "torch.fx.experimental.recording")
    loggers = list(map(logging.getLogger, (*names, "torch.fx.experimental.symbolic_shapes")))

    def is_mild(record: logging.LogRecord) -> bool:
        return record.levelno < logging.ERROR and not record.funcName.startswith("_suggest_")

    for logger in loggers:
        logger.addFilter(is_mild)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_mild)


def is_model_tensor(node: fx.Node) -> bool:
    """Whether an input of Dynamo's graph is a parameter or a buffer."""
    return bool(node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def path_of_source(source: str) -> str:
    """A module's path, from Dynamo's expression for it, such as `L['self']._modules['a']`."""
    steps = re.findall(r"\['([^']*)'\]|\.(\w+)|\[(\d+)\]", source)
    return ".".join(name for name in map("".join, steps[1:]) if name != "_modules")


def modules_guarded_on(attribute: str) -> list[Any]:
    """The modules on which Dynamo has guarded this attribute, for its current graph."""
    output = InstructionTranslator.current_tx().output
    sources: list[Any] = [guard.originating_source for guard in output.guards]
    owners = (x.base for x in sources if getattr(x, "member", None) == attribute)
    return list(dict.fromkeys(map(output.resolve_source_value, owners)))


def calls_around(node: fx.Node, module: nn.Module) -> list[str]:
    """Dynamo's names for the calls of a module that a node of its graph is inside."""
    calls = node.meta.get("nn_module_stack") or ()
    return [call for call in calls if call.partition("@")[0] == str(id(module))]


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def memory_of(tensor: Tensor) -> int:
    """Equal for two tensors, traced or real, that are views of one allocation."""
    return int(tensor.untyped_storage()._cdata)


def body_of(value: Tensor | UntypedStorage) -> int:
    """The address of its TensorImpl or StorageImpl."""
    return int(value._cdata)


def holders_of(value: Tensor | UntypedStorage) -> int:
    """How many references PyTorch has to it, apart from that of the Python object."""
    if isinstance(value, Tensor):
        return int(value._use_count()) - 1  # type: ignore[attr-defined]
    return torch._C._storage_Use_Count(value._cdata) - 1


def has_memory(tensor: Tensor) -> bool:
    """Whether it is dense, and has elements of its own at some address."""
    is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    is_stored = is_plain and torch._C._has_storage(tensor) and not tensor.is_nested
    return is_stored and not torch._is_functional_tensor(tensor) and address_of(tensor) > 0


def address_of(tensor: Tensor) -> int:
    """A tensor's data address. Unlike `data_ptr`, it leaves copy-on-write in force."""
    start: int = torch._C._data_address(tensor)  # type: ignore[attr-defined]
    return start and start + int(tensor.storage_offset()) * tensor.itemsize


def copy_on_write(tensor: Tensor) -> None:
    """Sets the storage's copy-on-write flag. The clone goes at once, so nothing is copied."""
    torch._lazy_clone(tensor.detach())


def reallocate(storage: UntypedStorage) -> None:
    """Moves its data into memory of its own. All tensors that share the storage follow."""
    storage._swap_data_ptr_(storage.clone())  # type: ignore[attr-defined, no-untyped-call]


def traces_with_dynamo(module: str, function: str) -> bool:
    return (module, function) == ("torch._dynamo.eval_frame", "compile_wrapper")


def has_modes() -> bool:
    return bool(torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack())


def active_modes() -> list[object]:
    """This thread's `TorchFunctionMode`s and `TorchDispatchMode`s."""
    return [*_get_current_function_mode_stack(), *_get_current_dispatch_mode_stack()]  # type: ignore[no-untyped-call]


def in_forward_mode() -> bool:
    """Whether tensors may carry tangents."""
    return torch.autograd.forward_ad._current_level >= 0


def mutates(target: object) -> bool:
    return isinstance(target, OpOverload) and target._schema.is_mutable


def written_by(operator: Any, args: Any, kwargs: Any) -> list[Tensor]:
    formals = operator._schema.arguments
    given = dict(zip((x.name for x in formals), args, strict=False)) | kwargs
    names = (x.name for x in formals if x.alias_info and x.alias_info.is_write)
    return [x for x in tree_leaves([given.get(name) for name in names]) if isinstance(x, Tensor)]


def fake_mode_of(examples: Iterable[Any]) -> FakeTensorMode:
    """The mode that these fake tensors belong to."""
    modes = (x.fake_mode for x in examples if isinstance(x, FakeTensor))
    return next(modes, None) or FakeTensorMode(allow_non_fake_inputs=True)


def outside_tracing() -> AbstractContextManager[Any]:
    """Disables the dispatch modes. Dynamo imports a back end with its fake mode in force."""
    return _disable_current_modes()


def backward_decompositions() -> dict[Any, Callable[..., Any]]:
    table = torch._decomp.decomposition_table
    return {op: split for op, split in table.items() if "backward" in str(op) and not mutates(op)}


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


def with_weights(module: nn.Module, weights: dict[str, Tensor]) -> AbstractContextManager[Any]:
    """In place of the module's own, under all the names that those have."""
    context: AbstractContextManager[Any] = _reparametrize_module(module, weights, tie_weights=True)
    return context


def next_autograd_number() -> int:
    """That of the next node of the backward graph."""
    return int(torch.autograd._get_sequence_nr())  # type: ignore[attr-defined, unused-ignore]


def autograd_number(node: Any) -> int:
    return int(node._sequence_nr())


def has_hooks(owner: Tensor | torch.optim.Optimizer) -> bool:
    """On a tensor's gradient, or around an optimiser's step."""
    names = (
        "_backward_hooks",
        "_post_accumulate_grad_hooks",
        "_optimizer_step_pre_hooks",
        "_optimizer_step_post_hooks",
    )
    return any(getattr(owner, name, None) for name in names)


def note_step(optimizer: torch.optim.Optimizer) -> None:
    """Or its scheduler would warn that it has not been called."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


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
