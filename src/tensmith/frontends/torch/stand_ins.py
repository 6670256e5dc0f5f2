"""Handles weights' attributes and subclasses, which export's fake tensors would lose."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor, nn

from tensmith.errors import TensmithError
from tensmith.frontends.torch.changes.reach import Reach

# A subclass may define these, and still compute as a plain tensor does.
_HOUSEKEEPING = frozenset(
    f"__{name}__"
    for names in ("new init repr str deepcopy reduce_ex", "module doc dict weakref annotations")
    for name in names.split()
) | {"__firstlineno__", "__static_attributes__"}


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


@contextmanager
def with_attributes(real: Mapping[str, Tensor], model: nn.Module) -> Iterator[None]:
    """Lends the fake weights in `model` such Python attributes as a quantiser's `weight.scale`."""
    lent = [
        (path, vars(fake), name, value)
        for path, fake in weights_of(model).items()
        for name, value in vars(real.get(path, fake)).items()
        if not hasattr(fake, name)
    ]
    for _, own, name, value in lent:
        own[name] = value
    yield
    for path, own, name, value in lent:
        if own.pop(name, None) is not value:
            raise TensmithError(
                f"the model changes the attribute {name!r} of {path.removeprefix('model.')}, "
                "which compiled code cannot do: keep it in a buffer"
            )


def check_classes(real: Mapping[str, Tensor], reach: Reach) -> None:
    """Refuses subclassed weights. Export keeps only wrapper subclasses, such as torchao's."""
    for path, weight in real.items():
        if not hasattr(weight, "__tensor_flatten__") and has_overrides(weight, reach.uses):
            raise TensmithError(
                f"the weight {path.removeprefix('model.')} is a {type(weight).__name__}, whose "
                "behaviour compiled code would lose: make it a plain tensor, or use "
                'torch.compile(model, backend="tensmith")'
            )


def has_overrides(tensor: Tensor, is_used: Callable[[str], bool]) -> bool:
    """Whether code that uses these names could tell it from a plain tensor by its class."""
    return any(
        name.startswith("__") or is_used(name)
        for kind in type(tensor).__mro__
        if kind not in nn.Parameter.__mro__
        for name in (*(vars(kind).keys() - _HOUSEKEEPING), kind.__name__)
    )
