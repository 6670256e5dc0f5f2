"""Detects, before each call, that a model has changed since it was traced."""

import copy
import enum
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from tensmith.frontends.torch.changes.guards import Guards
from tensmith.frontends.torch.changes.places import Place
from tensmith.frontends.torch.changes.reach import Reach
from tensmith.frontends.torch.changes.weights import WeightGuard


class Change(enum.Enum):
    VALUES = enum.auto()  # of weights. The graph is still right.
    SETTING = enum.auto()  # It is not, but is again if the change is taken back.
    STRUCTURE = enum.auto()


class Watch:
    def __init__(
        self,
        reach: Reach,
        ignored: Mapping[Place, Collection[Any]],
        tensors: Iterable[Tensor],
        state: Iterable[Tensor],
        read: Sequence[Tensor] = (),
    ) -> None:
        """`read` are the tensors whose values the model may have taken into Python when traced."""
        self.reach, self.weights = reach, WeightGuard(tensors, state)
        self._guards, self.read = Guards(reach, ignored), read
        self.cause = ""  # of the last change, in the user's terms
        self.is_frozen = False

    def with_state(self, state: Iterable[Tensor]) -> "Watch":
        twin = copy.copy(self)
        twin.weights = WeightGuard(self.weights.tensors, state)
        return twin

    def change(self, before_call: bool = True) -> Change | None:
        if self.is_frozen:
            return None
        if failure := self._guards.failure():
            place, key = failure
            self.cause = place.name(key)
            is_replaced = isinstance(place.before.get(key), Tensor | nn.Module)
            return Change.STRUCTURE if is_replaced else Change.SETTING
        weights = self.weights
        if weights.are_surely_unchanged():
            return None
        self.cause = "a weight"
        if weights.have_moved():
            return Change.STRUCTURE
        if weights.have_new_values(prepare=before_call):
            return Change.STRUCTURE if self.read else Change.VALUES
        return None
