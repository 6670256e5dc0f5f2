"""`tensmith.compile` and `tensmith.verify`, which hand a model to its front end."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, overload

from tensmith.core.extras import require
from tensmith.core.forking import delaying_forks
from tensmith.core.verdict import Verdict
from tensmith.errors import TensmithError
from tensmith.options import KEYWORDS, Options, read_options
from tensmith.runtime.observing import unobserved

if TYPE_CHECKING:
    from tensmith.frontends.onnx.model import CompiledOnnx
    from tensmith.frontends.onnx.reading import Source
    from tensmith.frontends.torch.calling.model import CompiledModel

_FOR_TRAINING = ("target", "threads", "precision", "passes", "fallback", "tune", "dump")


@overload
def compile(model: "Source", example_inputs: Any = None, **options: Any) -> "CompiledOnnx": ...
@overload
def compile(model: Any, example_inputs: Any = None, **options: Any) -> "CompiledModel": ...
def compile(  # type: ignore[misc]
    model: Any,
    example_inputs: Any = None,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
    entries: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    outputs: Sequence[str] | None = None,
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
) -> Any:
    """Compiles a module, a function or an exported program, by default for where its tensors are.

    With examples it builds now, and otherwise at the first call. An ONNX model needs none.
    """
    given = locals()
    options = read_options(**{name: given[name] for name in KEYWORDS})
    example = example_inputs, example_kwargs
    if not is_onnx(model):
        if input_shapes is not None or outputs is not None:
            raise TensmithError("input_shapes and outputs are for an ONNX model")
        return _from_torch(model, options, example, entries, dynamic_shapes)
    if entries is not None or dynamic_shapes is not None:
        raise TensmithError("entries and dynamic_shapes are for a PyTorch model")
    require("onnx", "onnx", "compiling an ONNX model")
    with delaying_forks(), unobserved():  # A child would wait for a half-done import for ever.
        from tensmith.frontends.onnx.model import compile_onnx

    return compile_onnx(model, options, *example, input_shapes, outputs)


def verify(
    model: Any,
    inputs: Any = None,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Verdict:
    """Compares with eager, module by module. The options are those of `compile`."""
    if options.get("precision") not in (None, "fp32") or options.get("max_error") is not None:
        raise TensmithError("a lower precision differs from eager by design: use .report() for it")
    package = "onnx" if is_onnx(model) else "torch"
    require(package, package, "compiling a model")
    if package == "onnx":
        from tensmith.frontends.onnx.verification import verify_source

        return verify_source(model, inputs, example_kwargs, **options)
    with delaying_forks(), unobserved():
        from tensmith.frontends.torch.calling.verification import verify_torch

    return verify_torch(model, inputs, example_kwargs=example_kwargs, **options)


def train_step(
    model: Any,
    optimizer: Any,
    example: Any = None,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
    max_grad_norm: float | None = None,
    accumulation_steps: int = 1,
    dynamic_shapes: Any = None,
    **options: Any,
) -> Any:
    """Forward, backward and update as one call, on the model's and the optimiser's own tensors.

    The model returns its loss, or a tuple that ends with it. The options are those of `compile`.
    """
    require("torch", "torch", "compiling a step of training")
    with delaying_forks(), unobserved():
        import torch

        from tensmith.frontends.torch.autograd.step import DistributedStep, Regime, TrainStep

    if wrong := [name for name in options if name not in _FOR_TRAINING]:
        raise TensmithError(
            f"train_step has no option {wrong[0]!r}. "
            f"Of compile's, it takes {', '.join(_FOR_TRAINING)}"
        )
    if (precision := options.pop("precision", None)) not in (None, "fp32", "bf16"):
        raise TensmithError(
            f"a step of training is in fp32, or in bf16 as under autocast, not in {precision!r}"
        )
    if not isinstance(model, torch.nn.Module):
        raise TensmithError(f"train_step needs an nn.Module, got {type(model).__name__}")
    regime = Regime(
        max_grad_norm, accumulation_steps, torch.bfloat16 if precision == "bf16" else None
    )
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        return DistributedStep(model, optimizer, regime, options)
    step = TrainStep(model, optimizer, regime, read_options(**options), dynamic_shapes)
    if example is not None or example_kwargs is not None:
        step.build(example, example_kwargs)
    return step


def is_onnx(model: object) -> bool:
    if isinstance(model, str | os.PathLike):
        return not os.fsdecode(model).lower().endswith((".pt", ".pt2", ".pth"))
    return isinstance(model, (bytes, getattr(sys.modules.get("onnx"), "ModelProto", bytes)))


def _from_torch(
    model: Any, options: Options, example: tuple[Any, Any], entries: Any, dynamic_shapes: Any
) -> "CompiledModel":
    require("torch", "torch", "compiling a model")
    with delaying_forks(), unobserved():
        from tensmith.frontends.torch.calling.builds import Shared
        from tensmith.frontends.torch.calling.entries import CompiledEntries
        from tensmith.frontends.torch.calling.function import CompiledFunction, examples
        from tensmith.frontends.torch.calling.warm_start import WarmStarting, may_start_warm
        from tensmith.frontends.torch.calls import bind

    has_example = any(x is not None for x in example)
    if entries is not None:
        if has_example:
            raise TensmithError("with entries, the example goes there too, as that of 'forward'")
        return CompiledEntries(model, options, entries, dynamic_shapes)
    compiled = (
        WarmStarting(model, Shared(options))
        if dynamic_shapes is None and may_start_warm(model, options)
        else CompiledFunction(model, Shared(options), dynamic_shapes)
    )
    if has_example:
        compiled._build_example(bind(compiled._signature, *examples(*example)))
    return compiled
