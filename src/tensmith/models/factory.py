"""Models from `file.py:factory` and `module:factory`."""

import importlib
import operator
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from tensmith.errors import TensmithError
from tensmith.models.blame import blaming
from tensmith.models.exported import from_program
from tensmith.models.inputs import inputs_for
from tensmith.models.shapes import InputShape
from tensmith.models.sources import ModelSource
from tensmith.models.subject import Inputs, Subject

# Not the file's own name, which may be that of a module in use, and not "__main__".
_MODULE_NAME = "_tensmith_factory"


def from_factory(source: ModelSource, shapes: Sequence[InputShape]) -> Subject:
    """Calls the factory. Any `shapes` replace its own example inputs."""
    name = f"{source.location}:{source.factory}"
    with blaming(f"cannot import {source.location}"):
        module = _import(source)
    try:
        factory = operator.attrgetter(source.factory)(module)
    except AttributeError:
        raise TensmithError(f"{source.location} has nothing named {source.factory!r}") from None
    if isinstance(factory, nn.Module) or not callable(factory):
        raise TensmithError(
            f"{name} must be a function that returns a model, but is a {type(factory).__name__}"
        )
    with blaming(f"{name} failed"):
        made = factory()

    model, example = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    inputs = None if example is None or shapes else _as_inputs(example, name)
    if isinstance(model, ExportedProgram):
        return from_program(model, shapes, inputs)
    if not callable(model):
        raise TensmithError(
            f"{name} must return a model, or a model and its example inputs, "
            f"but returned {type(model).__name__}"
        )
    _refuse_torchscript(model, name)
    if isinstance(model, nn.Module):
        with blaming(f"cannot put the model of {name} in evaluation mode"):
            model.eval()
    return Subject(model, inputs or inputs_for(model, shapes))


def _refuse_torchscript(model: object, name: str) -> None:
    parts = model.named_modules() if isinstance(model, nn.Module) else [("", model)]
    for path, part in parts:
        if isinstance(part, torch.jit.ScriptModule | torch.ScriptMethod):
            what = f"a model whose module {path} is TorchScript" if path else "TorchScript"
            raise TensmithError(
                f"{name} returned {what}, which torch.export cannot trace.\n"
                "Use the Python model, without torch.jit.script, trace or load. "
                "It can take its weights from the TorchScript's state_dict()."
            )


def _import(source: ModelSource) -> ModuleType:
    """Its folder goes first on `sys.path`, as with `python file.py` and `python -m module`."""
    if source.kind == "module":
        sys.path.insert(0, str(Path.cwd()))
        return importlib.import_module(source.location)
    path = Path(source.location).resolve()
    sys.path.insert(0, str(path.parent))
    module = sys.modules[_MODULE_NAME] = ModuleType(_MODULE_NAME)
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _as_inputs(example: object, name: str) -> Inputs:
    if isinstance(example, Tensor):
        return Inputs((example,), {})
    if isinstance(example, tuple | list):
        return Inputs(tuple(example), {})
    if isinstance(example, Mapping):
        return Inputs((), dict(example))
    raise TensmithError(
        f"the example inputs of {name} must be a tensor, a tuple or a dict, "
        f"but are {type(example).__name__}"
    )
