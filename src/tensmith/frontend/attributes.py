"""What a model assigns to its own attributes while it is traced.

Export drops such assignments, so every call would start from the same values.
"""

import copy
from typing import Any

from torch import Tensor, nn

from tensmith.errors import TensmithError
from tensmith.frontend import internals


def hidden_state(place: str) -> TensmithError:
    return TensmithError(
        f"{place} carries a tensor from one call to the next. To keep it, make it a buffer of a "
        "fixed shape with register_buffer."
    )


class Attributes:
    def __init__(self) -> None:
        self.before: dict[nn.Module, dict[str, Any]] = {}
        self.stashes: list[str] = []  # the attributes that were given a new tensor
        self._contents: dict[int, Any] = {}  # of each list and dict among them

    def note(self, module: nn.Module) -> None:
        if module not in self.before:
            self.before[module] = {**vars(module), **internals.buffers_of(module)}
            for name, value in vars(module).items():
                if type(value) in (list, dict) and name not in _MACHINERY:
                    self._contents[id(value)] = copy.copy(value)

    def settle(self, outputs: list[Tensor], read: dict[int, Tensor]) -> list[Tensor]:
        """Makes `self.buffer = new` a change in place, and gives the outputs to return.

        `read` has the real tensors that the model used, by id.
        """
        assigned = []
        for module, before in self.before.items():
            self._take_back_stashes(module, read)
            buffers = internals.buffers_of(module)
            for name, new in buffers.items():
                old = before.get(name)
                if new is old:
                    continue
                if old is None or new is None or (old.shape, old.dtype) != (new.shape, new.dtype):
                    raise TensmithError(
                        f"the buffer {type(module).__name__}.{name} is state, "
                        "so it must keep its shape and dtype"
                    )
                assigned.append((old, new.clone()))
                buffers[name] = old
        outputs = [output.clone() for output in outputs] if assigned else outputs
        for old, new in assigned:
            old.copy_(new)
        return outputs

    def _take_back_stashes(self, module: nn.Module, read: dict[int, Tensor]) -> None:
        """No stand-in for a tensor may stay in the user's model."""
        before, own = self.before[module], vars(module)
        weights = set(map(id, module.parameters(recurse=False)))
        for name in [name for name in own if name not in _MACHINERY]:
            old, place = before.get(name), f"{type(module).__name__}.{name}"
            if id(old) in read and own[name] is not old:
                raise hidden_state(place)
            tensors = (x for x in internals.tree_leaves(own[name]) if isinstance(x, Tensor))
            if any(internals.is_traced(x) and id(x) not in weights for x in tensors):
                self.stashes.append(place)
                if name in before:
                    own[name] = self._contents.get(id(old), old)
                else:
                    del own[name]


_MACHINERY = frozenset(vars(nn.Module()))
