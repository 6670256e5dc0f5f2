"""Keeps a model as it was when first built, for `freeze=True`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch
from torch import Tensor, UntypedStorage

from tensmith.frontends.torch import internals
from tensmith.frontends.torch.capture import Capture
from tensmith.frontends.torch.changes.places import Contents, Place
from tensmith.frontends.torch.changes.reach import Reach


class Snapshot:
    def __init__(self) -> None:
        self._readings: list[tuple[Reach, dict[Place, Contents]]] = []
        self._storages: dict[UntypedStorage, UntypedStorage] = {}  # the copy of each
        self._tensors: dict[int, tuple[Tensor, Tensor]] = {}  # each with its copy

    def freeze(self, capture: Capture) -> Capture:
        """The capture with copies of its weights, and with its guards turned off."""
        watch, boundary = capture.watch, capture.boundary
        self._readings.append((watch.reach, watch.reach.read()))
        for tensor in watch.weights.values:
            if id(tensor) not in self._tensors:
                self._tensors[id(tensor)] = tensor, self._copy(tensor)
        weights = {
            node: (name, self._tensors.get(id(value), (None, value))[1])
            for node, (name, value) in boundary.weights.items()
        }
        watch.is_frozen = True
        return replace(capture, boundary=replace(boundary, weights=weights))

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Restores the model for the block, so that it can be traced for other arguments."""
        with ExitStack() as undo:
            for reach, readings in self._readings:
                undo.enter_context(reach.preserved())
                reach.restore(readings)
            for tensor, copy in self._tensors.values():
                undo.callback(setattr, tensor, "data", tensor.data)
                tensor.data = copy
            yield

    def _copy(self, x: Tensor) -> Tensor:
        storage = x.untyped_storage()
        with torch.inference_mode(x.is_inference()), torch.no_grad(), internals.unseen_by_modes():
            if storage not in self._storages:
                copy = storage.clone()  # type: ignore[no-untyped-call]
                self._storages |= {storage: copy, copy: copy}
            return x.new_empty(0).set_(
                self._storages[storage], x.storage_offset(), x.shape, x.stride()
            )
