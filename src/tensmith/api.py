"""`tensmith.compile`, which hands a model to its front end."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tensmith.errors import TensmithError
from tensmith.frontends.torch.calling.builds import Shared
from tensmith.frontends.torch.calling.entries import CompiledEntries
from tensmith.frontends.torch.calling.function import CompiledFunction, examples
from tensmith.frontends.torch.calling.model import CompiledModel
from tensmith.frontends.torch.calls import bind
from tensmith.options import KEYWORDS, read_options


def compile(
    model: Any,
    example_inputs: Any = None,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
    entries: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    target: str = "native",
    threads: int | None = None,
    precision: str | None = None,
    calibration: Iterable[Any] | None = None,
    keep_float: Sequence[str] | None = None,
    max_error: float | None = None,
    io: str | None = None,
    range_check: bool = True,
    delegate: bool = False,
    require_full_delegation: bool = False,
    passes: Sequence[Callable[[Any], Any]] | None = None,
    fallback: bool = False,
    freeze: bool = False,
    tune: bool = False,
    dump: str | os.PathLike[str] | None = None,
) -> CompiledModel:
    """Compiles a module, a function or an exported program, by default for where its tensors are.

    With examples it builds now, and otherwise at the first call.
    """
    given = locals()
    options = read_options(**{name: given[name] for name in KEYWORDS})
    has_example = example_inputs is not None or example_kwargs is not None
    if entries is not None:
        if has_example:
            raise TensmithError("with entries, the example goes there too, as that of 'forward'")
        return CompiledEntries(model, options, entries, dynamic_shapes)
    compiled = CompiledFunction(model, Shared(options), dynamic_shapes)
    if has_example:
        compiled._build_example(
            bind(compiled._signature, *examples(example_inputs, example_kwargs))
        )
    return compiled
