"""`tensmith.verify`: where does a compiled model first part from eager?"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from tensmith.core.verdict import Verdict
from tensmith.frontends.torch import internals
from tensmith.frontends.torch.calling.builds import Shared
from tensmith.frontends.torch.calling.comparison import disagreement, peak_error
from tensmith.frontends.torch.calling.effects import undone
from tensmith.frontends.torch.calling.function import CompiledFunction, examples
from tensmith.frontends.torch.calls import bind, signature_of
from tensmith.frontends.torch.trees import flatten
from tensmith.options import Options, read_options
from tensmith.runtime.observing import unobserved
from tensmith.targets.cpu.pipeline import CpuTarget

_WHOLE = "(model)"


class _Tapped(nn.Module):
    """Gives the results of every call of a submodule, with its path, and last the model's own."""

    def __init__(self, model: Callable[..., Any]) -> None:
        super().__init__()
        self.model = model

    def forward(self, args: Any, kwargs: Any) -> list[tuple[str, list[Tensor]]]:
        taps: list[tuple[str, list[Tensor]]] = []
        modules = self.model.named_modules() if isinstance(self.model, nn.Module) else ()
        with ExitStack() as hooks:
            for path, module in modules:

                def tap(module: nn.Module, args: Any, result: Any, path: str = path) -> None:
                    leaves = internals.tree_leaves(result)
                    taps.append((path, [x.clone() for x in leaves if isinstance(x, Tensor)]))

                if path:
                    hooks.enter_context(module.register_forward_hook(tap))
            result = self.model(*args, **kwargs)
        return [*taps, (_WHOLE, _tensors(result))]


@unobserved()
def verify_torch(
    model: Callable[..., Any] | ExportedProgram,
    inputs: Sequence[Any] | Tensor | None = None,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Verdict:
    """Compares with eager, module by module. The options are those of `compile`.

    Random numbers are left to PyTorch, so that both sides compute from the same ones.
    """
    args, kwargs = examples(inputs, example_kwargs)
    dynamic_shapes = options.pop("dynamic_shapes", None)
    fast = CompiledFunction(model, Shared(read_options(**options)), dynamic_shapes)
    fast._build_example(bind(fast._signature, args, kwargs))
    capture, draws = fast._current("capture").capture, fast._current("capture").draws
    eager = model.module() if isinstance(model, ExportedProgram) else model
    call = bind(signature_of(eager), args, kwargs)

    def run(function: Callable[[Any, Any], Any]) -> Any:
        copies = (tensor.detach().clone() for tensor in call.tensors)
        reach = capture.watch.reach
        with reach.preserved(), undone(reach.modules, capture.boundary.state), torch.no_grad():
            return function(*call.unpack(call.arguments.build(copies)))

    def built(model: Any, dynamic_shapes: Any = None) -> CompiledFunction:
        settings = read_options(**options | {"dump": None})
        return CompiledFunction(
            model, _without_draws(settings) if draws else Shared(settings), dynamic_shapes
        )

    fast = built(model, dynamic_shapes) if draws else fast

    # Keeping every module's results prevents fusion, so the model is also built as it would be.
    whole = run(lambda args, kwargs: _tensors(fast(*args, **kwargs)))
    references = run(_Tapped(eager))
    results = []
    if eager is model and len(references) > 1:
        results = run(built(_Tapped(eager)))
    if not results:
        references = references[-1:]
    errors: dict[str, float] = {}
    first = None
    pairs = [*zip(references, results, strict=False), (references[-1], (_WHOLE, whole))]
    for (path, expected), (other_path, got) in pairs:
        is_comparable = path == other_path and [x.shape for x in got] == [x.shape for x in expected]
        error = max(map(peak_error, got, expected), default=0.0) if is_comparable else float("inf")
        errors[path] = max(error, errors.get(path, 0.0))
        if first is None and (not is_comparable or disagreement(got, expected)):
            first = path
    return Verdict(errors, first)


class _Quiet(Shared):
    """The user has not asked for this fallback, and need not hear of it."""

    def warn(self, message: str) -> None:
        pass


def _without_draws(options: Options) -> Shared:
    if isinstance(options.target, CpuTarget):
        options = replace(options, target=replace(options.target, draws=False), tune=False)
    return _Quiet(replace(options, fallback=True))


def _tensors(result: object) -> list[Tensor]:
    tensors: list[Tensor] = []
    flatten(result, tensors, "result")
    return [tensor.clone() for tensor in tensors]  # A result may be the state itself.
