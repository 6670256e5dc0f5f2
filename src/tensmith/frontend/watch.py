"""Notices that a model has changed since it was compiled.

This runs before every call. So a fingerprint goes first, and each check behind it is one pass of C
code over a flat list.
"""

import enum
import operator
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from tensmith.frontend import internals
from tensmith.frontend.fingerprint import fingerprint_of


class Change(enum.Enum):
    VALUES = enum.auto()  # of weights; the graph is still right
    STRUCTURE = enum.auto()


class Watch:
    def __init__(
        self,
        modules: Iterable[nn.Module],
        tensors: Iterable[Tensor],
        tables: Iterable[Mapping[str, Any]] = (),
        state: Iterable[Tensor] = (),
        decides: bool = False,
    ) -> None:
        """Watches the modules with all that they hold, these tensors, and the tables' entries.

        The values of `state` are read afresh by each call.
        `decides` says that the model's Python code read a tensor's value while it was traced.
        """
        self._decides = decides
        entries = [(table, key) for table in tables for key in table]
        self.modules = list(dict.fromkeys(inner for outer in modules for inner in outer.modules()))
        for module in self.modules:
            own = vars(module)
            entries += [(own, k) for k in own if k == "training" or isinstance(own[k], Tensor)]
            entries += [(table, key) for table in internals.registries(module) for key in table]
        self._tables = [table for table, _ in entries]
        self._keys = [key for _, key in entries]
        self._values = [table[key] for table, key in entries]
        # A sequence of layers can also grow.
        self._sequences = list(
            {id(t): t for t, k in entries if isinstance(t[k], nn.Module) and k == "0"}.values()
        )
        self._lengths = list(map(len, self._sequences))
        held = [*tensors, *(value for value in self._values if isinstance(value, Tensor))]
        self._tensors = list({id(tensor): tensor for tensor in held}.values())
        live = set(map(id, state))
        self._counted = [x for x in self._tensors if id(x) not in live and not x.is_inference()]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        self._layouts = self._read_layouts()
        self._versions = self.read_versions()
        distinct = {id(table): table for table in self._tables}.values()
        self._fingerprint = fingerprint_of(distinct, self._tensors, self._counted)
        self._unchanged: bytes | None = None  # a fingerprint that was taken just before a look

    def change(self) -> Change | None:
        fingerprint = self._fingerprint()
        if fingerprint is not None and fingerprint == self._unchanged:
            return None
        change = self._look()
        self._unchanged = None if change else fingerprint
        return change

    def _look(self) -> Change | None:
        try:
            values = map(operator.getitem, self._tables, self._keys)
            if not all(map(operator.is_, values, self._values)):
                return Change.STRUCTURE
        except KeyError:
            return Change.STRUCTURE
        if list(map(len, self._sequences)) != self._lengths:
            return Change.STRUCTURE
        # As after `weight.data = other`, or `model.double()`.
        if list(map(Tensor.data_ptr, self._tensors)) != self._addresses:
            return Change.STRUCTURE
        if self.read_versions() == self._versions:
            return None
        is_same_graph = not self._decides and self._read_layouts() == self._layouts
        return Change.VALUES if is_same_graph else Change.STRUCTURE

    def read_versions(self) -> list[int]:
        return list(map(internals.version_of, self._counted))

    def accept(self, versions: list[int]) -> None:
        """Takes these for the versions that were compiled."""
        self._versions, self._unchanged = versions, None

    def _read_layouts(self) -> list[object]:
        return [(tensor.dtype, tensor.shape, tensor.stride()) for tensor in self._tensors]
