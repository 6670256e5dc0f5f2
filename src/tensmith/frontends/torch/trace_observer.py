"""Observes a model while it is traced, for what torch.export does not record."""

import inspect
import itertools
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from tensmith.errors import TensmithError
from tensmith.frontends.torch import internals
from tensmith.frontends.torch.changes.reach import unrecorded
from tensmith.frontends.torch.problems import COLUMN_NOTE, SOURCE_NOTE, TRAINING_NOTE, user_frame
from tensmith.frontends.torch.recurrent import KINDS, OPAQUE
from tensmith.frontends.torch.respellings import RESPELLINGS

READERS = frozenset(
    (
        *("item", "tolist", "numpy", "equal", "allclose", "is_nonzero"),
        *("__array__", "__bool__", "__float__", "__index__", "__int__", "__contains__"),
    )
)
_LAYOUT_READERS = frozenset(("stride", "is_contiguous", "dim_order"))
# Whether these give a view or a copy depends on the strides of their operand.
_VIEWS_OR_COPIES = frozenset(("contiguous", "reshape", "reshape_as", "flatten", "ravel"))


class TraceObserver(TorchFunctionMode):
    """Finds the real tensors in use, such as a closure's, and notes source lines."""

    def __init__(self, inputs: Sequence[Tensor], caller: FrameType | None) -> None:
        super().__init__()
        self.tensors: dict[int, Tensor] = {}
        self.rebound: dict[int, tuple[Tensor, Tensor]] = {}  # by `tensor.data = other`
        self.reads_values = False  # of real tensors, into Python
        self.read: list[Tensor] = []  # weights whose values have reached Python through fake ones
        self.reads_offsets = False
        self.maybe_copied: list[Tensor] = []  # by `contiguous`, which leaves no node if it need not
        self.depends_on_strides = False
        self._inputs = inputs
        self._caller = caller  # the frame that calls the model

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():  # as it is for the inside of `torch.cond`
            return func(*args, **(kwargs or {}))
        with unrecorded():
            return self._call(func, args, kwargs or {})

    def current(self, tensor: Tensor) -> Tensor:
        return self.rebound[id(tensor)][1] if id(tensor) in self.rebound else tensor

    def _call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        for argument in (*args, *kwargs.values()):
            for item in argument if isinstance(argument, list | tuple) else (argument,):
                if isinstance(item, Tensor) and not internals.is_traced(item):
                    self.tensors[id(item)] = item
                    self.reads_values |= name in READERS
        self.depends_on_strides |= name in _LAYOUT_READERS
        self.reads_offsets |= name == "storage_offset"
        self.maybe_copied += args[:1] if name == "contiguous" else ()
        # Export would miss what is done through `.data`.
        if getattr(func, "__self__", None) is Tensor.data:
            if name == "__set__":
                return self._rebind(*args)
            func = Tensor.detach
        func = self._respelled(func, args, kwargs)
        if self.rebound:
            args, kwargs = internals.tree_map_only(Tensor, self.current, (args, kwargs))
        # Dynamo's graphs come with their notes.
        noted = fx.traceback.get_current_meta().get("custom", {}).get(SOURCE_NOTE)
        with fx.traceback.annotate({SOURCE_NOTE: noted} if noted else self._notes()):
            return func(*args, **kwargs)

    def _respelled(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # The overload for packed sequences has a list as its fourth argument.
        if getattr(func, "__name__", "") in KINDS and any(isinstance(x, bool) for x in args[3:4]):
            func = OPAQUE.get(func, func)
        return func if "out" in kwargs else RESPELLINGS.get(func, func)

    def _path_of(self, module: nn.Module | None) -> str | None:
        """None leaves it to export."""
        return None

    def _rebind(self, tensor: Tensor, other: Tensor) -> None:
        if any(tensor is x for x in self._inputs):
            raise TensmithError("an argument's .data is assigned: use copy_() to change it")
        self.rebound[id(tensor)] = tensor, self.current(other)

    def _notes(self) -> dict[str, Any]:
        frames: dict[tuple[str, int], FrameType] = {}
        frame, module = inspect.currentframe(), None
        while frame and frame is not self._caller:
            frames.setdefault((frame.f_code.co_filename, frame.f_lineno), frame)
            module = _module_of(frame) if module is None else module
            frame = frame.f_back
        place = user_frame(list(frames)[::-1])
        notes = {
            SOURCE_NOTE: (*place, self._path_of(module)),
            COLUMN_NOTE: _column(frames.get(place)),
        }
        return notes | {TRAINING_NOTE: module is not None and module.training}


def writes_to_view_or_copy(graph: fx.Graph, maybe_copied: Iterable[Tensor] = ()) -> bool:
    """Whether `graph`, not yet functional, writes where strides decide on view or copy."""
    unsure, written = set(map(internals.memory_of, maybe_copied)), set[int]()
    for node in graph.nodes:
        if internals.mutates(node.target):
            written |= storages_of(node)
        elif _is_view_or_copy(node) and _has_other_readers(node.all_input_nodes[0]):
            unsure |= storages_of(node) | storages_of(node.args[0])
    return not unsure.isdisjoint(written)


def _is_view_or_copy(node: fx.Node) -> bool:
    name = getattr(node.target, "__name__", "").partition(".")[0]
    formats = (x for x in (*node.args, *node.kwargs.values()) if type(x) is torch.memory_format)
    return name in _VIEWS_OR_COPIES or (name == "to" and any(formats))


def _has_other_readers(node: fx.Node) -> bool:
    """Whether its memory is reached in any way but through its one user."""
    if len(node.users) > 1 or node.op in ("placeholder", "get_attr"):
        return True
    bases = (x for x in node.all_input_nodes if storages_of(x) & storages_of(node))
    return any(map(_has_other_readers, bases))


def storages_of(node: object) -> set[int]:
    """Export calls a node's example `val`, and Dynamo `example_value`."""
    meta = node.meta if isinstance(node, fx.Node) else {}
    examples = internals.tree_leaves(meta.get("example_value", meta.get("val")))
    dense = (x for x in examples if isinstance(x, Tensor) and x.layout is torch.strided)
    return set(map(internals.memory_of, dense))


def _module_of(frame: FrameType) -> nn.Module | None:
    """The module whose method a frame runs. Export's own record lacks those outside the model."""
    owner = frame.f_locals.get("self") if "self" in frame.f_code.co_varnames[:1] else None
    return owner if issubclass(type(owner), nn.Module) else None


def _column(frame: FrameType | None) -> int:
    """The column of the call that a frame is in, from 1, or 0 if Python has kept none."""
    if frame is None:
        return 0
    _, _, start, _ = next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    return 0 if start is None else start + 1
