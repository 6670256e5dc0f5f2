"""Runs torch.export, so that what follows sees only tensors in, ATen operators, and tensors out."""

import inspect
import itertools
import threading
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from inspect import Parameter, Signature
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from tensmith.core.origin import Origin
from tensmith.errors import TensmithError
from tensmith.frontend import internals
from tensmith.frontend.aten import RULES
from tensmith.frontend.calls import Call, bind
from tensmith.frontend.problems import Problem, user_frame
from tensmith.frontend.sightings import Sightings
from tensmith.frontend.training import switch_off_training
from tensmith.frontend.trees import Structure, flatten
from tensmith.frontend.watch import Watch

# torch.export keeps its state in globals, and puts stand-ins into the model while it traces.
TRACING = threading.RLock()


@dataclass(frozen=True)
class Capture:
    program: ExportedProgram  # functional, and decomposed to the operators that we import
    root: str  # the path of the user's model in it
    arguments: Structure
    results: Structure
    # For each tensor of the arguments and of the results, its number among the program's.
    inputs: Sequence[int]
    outputs: Sequence[int]
    problems: Sequence[Problem]
    watch: Watch


class _ModelFailed(Exception):
    """Carries the model's error past torch.export, which would print a graph for some kinds."""


class _Flat(nn.Module):
    """A model as a function from a list of tensors to a list of tensors."""

    def __init__(self, model: Callable[..., Any], call: Call) -> None:
        super().__init__()
        owner = getattr(model, "__self__", model)
        self.model = owner if isinstance(owner, nn.Module) else None
        self.sightings = Sightings()
        results: list[Structure] = []
        # A function, because export undoes changes to a module's lists.
        self.results: Callable[[], Structure] = results.pop

        def run(tensors: list[Tensor]) -> list[Tensor]:
            named = call.arguments.build(iter(tensors))
            args, kwargs = call.unpack(named)
            try:
                with self.sightings.recording(inspect.currentframe()):
                    result = model(*args, **kwargs)
            except Exception as error:
                raise _ModelFailed from error
            after: list[Tensor] = []
            if flatten(named, after, "argument") != call.arguments or list(map(id, after)) != list(
                map(id, tensors)
            ):
                raise TensmithError(
                    "the model changes a list, dict or object that it is given, "
                    "which compiled code cannot do: let it return the new value instead"
                )
            outputs: list[Tensor] = []
            results.append(flatten(result, outputs, "result"))
            return outputs

        self.run = run

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        return self.run(tensors)


def capture_model(model: Callable[..., Any], call: Call) -> Capture:
    flat = _Flat(model, call)
    with _tracing(flat.parameters()):
        # Copies, because export would take one tensor that is passed twice for a single input.
        examples = [torch.empty(x.shape, dtype=x.dtype) for x in call.tensors]
        program = torch.export.export(flat, (examples,), strict=False)
        problems = switch_off_training(program.graph_module, "model")
        program = program.run_decompositions(_decompositions())
    seen = flat.sightings
    modules = [*flat.children(), *seen.modules]
    return Capture(
        program,
        "model",
        call.arguments,
        flat.results(),
        range(len(call.tensors)),
        range(len(program.graph_signature.user_outputs)),
        problems,
        Watch(modules, seen.tensors.values(), decides=seen.reads_values),
    )


def signature_of_program(program: ExportedProgram) -> Signature:
    args, kwargs = _numbered_arguments(program)
    recorded = program.module_call_graph[0].signature
    names = (recorded.forward_arg_names if recorded else None) or []
    names = [*names[: len(args)], *(f"args_{n}" for n in range(len(names), len(args))), *kwargs]
    return Signature([Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in names])


def capture_program(program: ExportedProgram, given: Call) -> Capture:
    call = bind(signature_of_program(program), *_numbered_arguments(program))
    if given.arguments != call.arguments:
        expected, got = (x.arguments.build(itertools.repeat("<tensor>")) for x in (call, given))
        raise TensmithError(f"the program was exported for the arguments {expected}, but got {got}")
    specs = program.graph_signature.output_specs
    leaves = _numbered([spec.arg for spec in specs if spec.kind is OutputKind.USER_OUTPUT])
    outputs: list[Tensor] = []
    results = flatten(program.call_spec.out_spec.unflatten(leaves), outputs, "result")
    watch = Watch((), (), (program.state_dict, program.constants))
    with _tracing(program.parameters()):
        private = internals.with_own_graph(program)
        problems = switch_off_training(private.graph_module, "")
        private = private.run_decompositions(_decompositions())
    inputs = [int(tensor) for tensor in call.tensors]
    return Capture(
        private, "", call.arguments, results, inputs, list(map(int, outputs)), problems, watch
    )


def _numbered_arguments(program: ExportedProgram) -> tuple[Sequence[Any], dict[str, Any]]:
    specs = program.graph_signature.input_specs
    leaves = _numbered([spec.arg for spec in specs if spec.kind is InputKind.USER_INPUT])
    args, kwargs = program.call_spec.in_spec.unflatten(leaves)
    return args, kwargs


def _numbered(leaves: Sequence[object]) -> list[object]:
    """Constants as they are, and for each other leaf a tensor that holds its position."""
    return [
        leaf.value if isinstance(leaf, ConstantArgument) else torch.tensor(position)
        for position, leaf in enumerate(leaves)
    ]


def _decompositions() -> dict[Any, Callable[..., Any]]:
    """PyTorch's own, less those of the operators that have a rule, which stay whole."""
    table = torch.export.default_decompositions().materialize()
    table |= internals.further_decompositions("elu", "linalg_vector_norm")
    return {operator: split for operator, split in table.items() if operator not in RULES}


@contextmanager
def _tracing(weights: Iterable[Tensor]) -> Iterator[None]:
    """Inference, whatever mode the caller is in, with export's failures as errors of ours."""
    with (
        TRACING,
        warnings.catch_warnings(),
        torch.inference_mode(any(weight.is_inference() for weight in weights)),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        warnings.filterwarnings("ignore", category=FutureWarning, module="copyreg")
        try:
            yield
        except TensmithError:
            raise
        except Exception as caught:
            error = caught.__cause__ or caught if isinstance(caught, _ModelFailed) else caught
            raise _cannot_trace(error) from error


def _cannot_trace(error: BaseException) -> TensmithError:
    frames = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    position = Origin("", "", *user_frame(frames)).position
    reason = str(error).strip().partition("\n")[0]
    return TensmithError(
        f"torch.export cannot trace the model{f' at {position}' * bool(position)}: "
        f"{type(error).__name__}: {reason}"
    )
