"""Parses a model's name or path. A mistake in it is reported before torch is imported."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from tensmith.core.extras import require
from tensmith.core.lfs import refuse_lfs_pointer
from tensmith.errors import TensmithError

EXAMPLE = "example:mobilenetv2"


@dataclass(frozen=True)
class ModelSource:
    kind: Literal["example", "exported", "file", "module", "onnx", "transformers"]
    location: str  # a path, a module's name or a name on the hub
    name: str  # for the compiled file
    factory: str = ""
    revision: str | None = None  # on the hub: a branch, a tag or a commit
    prompt: str | None = None  # for a sentence encoder, in place of its default one


def parse_source(text: str, prompt: str | None = None) -> ModelSource:
    """Parses the name, and checks that the packages needed to load it are installed."""
    source = replace(_parse(text), prompt=prompt)
    if prompt is not None and source.kind != "transformers":
        raise TensmithError("--prompt is for a sentence-transformers model")
    if source.kind == "transformers":
        require("transformers", "hf", "a transformers model")
        require("torch", "hf", "a transformers model")
    package = "onnx" if source.kind == "onnx" else "torch"
    require(package, package, "compiling")
    return source


def is_artifact(text: str) -> bool:
    suffix = Path(text).suffix.lower()
    return suffix == ".tsm" or (suffix not in (".onnx", ".pt2", ".py") and Path(text).is_file())


def _parse(text: str) -> ModelSource:
    path = Path(text)
    suffix = path.suffix.lower()
    refuse_lfs_pointer(path)
    if text.startswith("example:"):
        if text != EXAMPLE:
            raise TensmithError(f"there is no {text}; the one example is {EXAMPLE}")
        return ModelSource("example", "", "mobilenetv2")
    if text.startswith("hf:") and (name := text.removeprefix("hf:")):
        return _on_hub(name)
    if text and path.is_dir():
        if not any((path / name).is_file() for name in ("config.json", "modules.json")):
            raise TensmithError(f"{text!r} is not a transformers folder: it has no config.json")
        return ModelSource("transformers", text, path.resolve().name)
    if suffix == ".onnx":
        return ModelSource("onnx", _existing(text), path.stem)
    if suffix == ".pt2":
        return ModelSource("exported", _existing(text), path.stem)
    if suffix == ".py":
        raise TensmithError(f"name the function that makes the model too, as in {text}:FACTORY")
    if suffix == ".tsm":
        raise TensmithError(f"{text!r} is a compiled model, not one to compile")
    location, _, factory = text.rpartition(":")
    if _is_dotted_name(factory):
        if location.lower().endswith(".py"):
            return ModelSource("file", _existing(location), Path(location).stem, factory)
        if _is_dotted_name(location):
            return ModelSource("module", location, factory, factory)
    raise TensmithError(
        f"{text!r} is not a model: give FILE.pt2, FILE.onnx, FILE.py:FACTORY, MODULE:FACTORY, "
        f"hf:ORG/NAME, a transformers folder or {EXAMPLE}"
    )


def _on_hub(text: str) -> ModelSource:
    """Parses `ORG/NAME[@REVISION]`. As in transformers, a folder of that name comes first."""
    name, at, revision = (text, "", "") if Path(text).is_dir() else text.partition("@")
    if at and not (name and revision):
        raise TensmithError(f"'hf:{text}' is not like hf:ORG/NAME@REVISION")
    if at and Path(name).is_dir():
        raise TensmithError(f"{name!r} is a folder here, which has no revision {revision!r}")
    return ModelSource("transformers", name, Path(name).name, revision=revision or None)


def _existing(path: str) -> str:
    if not Path(path).is_file():
        raise TensmithError(f"there is no file {path!r}")
    refuse_lfs_pointer(Path(path))
    return path


def _is_dotted_name(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))
