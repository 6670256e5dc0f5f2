"""What the MODEL argument names. A slip in it is reported before torch is imported."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tensmith.errors import TensmithError
from tensmith.extras import require

EXAMPLE = "example:mobilenetv2"


@dataclass(frozen=True)
class ModelSource:
    kind: Literal["example", "exported", "file", "module", "transformers"]
    location: str  # a path, a module's name or a name on the hub
    name: str  # for the compiled file
    factory: str = ""


def parse_source(text: str) -> ModelSource:
    """Also makes sure that the packages to load it with are installed."""
    source = _parse(text)
    if source.kind == "transformers":
        require("transformers", "hf", "a transformers model")
        require("torch", "hf", "a transformers model")
    require("torch", "torch", "compiling")
    return source


def is_artifact(text: str) -> bool:
    path = Path(text)
    return path.suffix == ".tsm" or (path.suffix not in (".pt2", ".py") and path.is_file())


def _parse(text: str) -> ModelSource:
    path = Path(text)
    if text.startswith("example:"):
        if text != EXAMPLE:
            raise TensmithError(f"there is no {text}; the one example is {EXAMPLE}")
        return ModelSource("example", "", "mobilenetv2")
    if text.startswith("hf:") and (name := text.removeprefix("hf:")):
        return ModelSource("transformers", name, Path(name).name)
    if text and path.is_dir():
        if not any((path / name).is_file() for name in ("config.json", "modules.json")):
            raise TensmithError(f"{text!r} is not a transformers folder: it has no config.json")
        return ModelSource("transformers", text, path.resolve().name)
    if path.suffix == ".pt2":
        return ModelSource("exported", _existing(text), path.stem)
    if path.suffix == ".py":
        raise TensmithError(f"name the function that makes the model too, as in {text}:FACTORY")
    if path.suffix == ".tsm":
        raise TensmithError(f"{text!r} is a compiled model, not one to compile")
    location, _, factory = text.rpartition(":")
    if _is_dotted_name(factory):
        if location.endswith(".py"):
            return ModelSource("file", _existing(location), Path(location).stem, factory)
        if _is_dotted_name(location):
            return ModelSource("module", location, factory, factory)
    raise TensmithError(
        f"{text!r} is not a model: give FILE.pt2, FILE.py:FACTORY, MODULE:FACTORY, hf:ORG/NAME, "
        f"a transformers folder or {EXAMPLE}"
    )


def _existing(path: str) -> str:
    if not Path(path).is_file():
        raise TensmithError(f"there is no file {path!r}")
    return path


def _is_dotted_name(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))
