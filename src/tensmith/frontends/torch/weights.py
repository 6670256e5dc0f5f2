"""A model's tensors as the named weights of a program."""

import functools
from collections.abc import Hashable, Sequence

from torch import Tensor

from tensmith.core.constants import Data, Weight
from tensmith.core.dtypes import Array
from tensmith.frontends.torch import internals
from tensmith.frontends.torch.dtypes import dtype_of, to_array


class NamedWeights:
    """The weights that graphs read. Tied ones are one, under the first of their names."""

    def __init__(self) -> None:
        self.by_name: dict[str, Weight] = {}
        self.tensors: dict[Weight, list[Tensor]] = {}
        self._data: dict[Hashable, Data] = {}

    def data_of(self, name: str, tensor: Tensor) -> Data:
        """An expanded tensor is stored once. No array is kept, as one would clear its barrier."""
        place = internals.memory_of(tensor), tensor.storage_offset(), tensor.stride()
        key = *place, tensor.shape, tensor.dtype, tensor.is_neg(), tensor.is_conj()
        if key not in self._data:
            name = f"{name}.{len(self.by_name)}" if name in self.by_name else name
            weight = self.by_name[name] = Weight(name)
            shape = [
                n if step else min(n, 1)
                for n, step in zip(tensor.shape, tensor.stride(), strict=True)
            ]
            load = functools.partial(_core_of, tensor, shape)
            self._data[key] = Data.of_weight(weight, dtype_of(tensor.dtype), shape, load)
        (weight,) = self._data[key].weights
        self.tensors.setdefault(weight, []).append(tensor)
        return self._data[key]

    def weight_of(self, name: str, tensor: Tensor) -> Weight:
        """For a tensor that only PyTorch reads, and that may have any type."""
        weight = self.by_name.setdefault(name, Weight(name))
        self.tensors.setdefault(weight, []).append(tensor)
        return weight


def _core_of(tensor: Tensor, shape: Sequence[int]) -> Array:
    with internals.unseen_by_modes():
        return to_array(tensor.detach().as_strided(shape, tensor.stride()))
