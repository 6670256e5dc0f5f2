"""PyTorch's private names. A new release of it changes only this file and `retracing`."""

import functools
import logging
import operator
import re
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeAlias

import torch
import torch.ao.quantization.fx._decomposed  # which defines PT2E's operators
from torch import Tensor, UntypedStorage, fx, nn
from torch._decomp import get_decompositions
from torch._dynamo.exc import UserError
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._export.utils import _compiling_state_context
from torch._higher_order_ops import effects
from torch._inductor.fx_passes import control_dependencies as control_dependencies
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.export.dynamic_shapes import _DimHint
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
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
def pooling_without_guards() -> Iterator[None]:
    """PyTorch 2.11 asks whether a stride divides a size, so its trace serves only some sizes."""
    shapes: Any = torch._meta_registrations
    divide, shapes.div_rtn = shapes.div_rtn, operator.floordiv
    try:
        yield
    finally:
        shapes.div_rtn = divide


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
    scope = {"G": output.root_tx.f_globals, "L": output.root_tx.f_locals}
    return list(dict.fromkeys(x.get_value(scope, {}, {}) for x in owners))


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
