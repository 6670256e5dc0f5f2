"""Parses a model's name or path. A mistake in it is reported before torch is imported."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from tensmith.core.extras import require
from tensmith.core.lfs import refuse_lfs_pointer
from tensmith.errors import TensmithError
from tensmith.models.files import explain_weights, folder_around, is_artifact, is_exported, model_in

EXAMPLE = "example:mobilenetv2"
FORMS = (
    "ORG/NAME[@REVISION] on Hugging Face, a model's folder, an exported program, FILE.onnx, "
    f"FILE.py:FACTORY, MODULE:FACTORY or {EXAMPLE}"
)
# Hugging Face's oldest models have no owner, and each of those has a digit or a hyphen.
_HUB_NAME = re.compile(
    r"(\w[\w.-]{,95}/\w[\w.-]{,95}|[a-z]{1,40}[\d-][a-z\d-]{,50})(@.+)?", re.ASCII
)
_SUFFIXES = (
    *(".tsm", ".pt", ".pt2", ".pth", ".pte", ".ckpt", ".bin", ".safetensors"),
    *(".json", ".py", ".onnx", ".gguf"),
)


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


def locate(text: str) -> tuple[ModelSource, Path | None]:
    """A task's source: the repository, and the ONNX file in it if that is what was named."""
    path = Path(text)
    refuse_lfs_pointer(path)
    if source := _repository(text):
        return source, path.absolute() if path.suffix.lower() == ".onnx" else None
    explain_weights(path)
    if path.suffix.lower() == ".onnx" and path.is_file():
        raise TensmithError(f"{text!r} needs the model's config.json and tokenizer beside it")
    raise TensmithError(
        f"{text!r} is not a model's name on the hub, its folder, a .gguf file or a .tsm file"
    )


def _parse(text: str) -> ModelSource:
    path = Path(text)
    suffix = path.suffix.lower()
    refuse_lfs_pointer(path)
    if text.startswith("example:"):
        if text != EXAMPLE:
            raise TensmithError(f"there is no {text}; the one example is {EXAMPLE}")
        return ModelSource("example", "", "mobilenetv2")
    if suffix == ".onnx" and not path.is_dir() and not text.startswith("hf:"):
        return ModelSource("onnx", _existing(text), path.stem)
    if is_exported(path):
        return ModelSource("exported", text, path.stem)
    if source := _repository(text):
        return source
    explain_weights(path)
    if suffix == ".pt2":
        return ModelSource("exported", _existing(text), path.stem)
    if suffix == ".py":
        raise TensmithError(f"name the function that makes the model too, as in {text}:FACTORY")
    if is_artifact(text):
        raise TensmithError(f"{text!r} is a compiled model, not one to compile")
    location, _, factory = text.rpartition(":")
    if _is_dotted_name(factory):
        if location.lower().endswith(".py"):
            return ModelSource("file", _existing(location), Path(location).stem, factory)
        if _is_dotted_name(location):
            return ModelSource("module", location, factory, factory)
    raise TensmithError(f"{text!r} is not a model: give {FORMS}")


def _repository(text: str) -> ModelSource | None:
    """A model on the hub or in a folder."""
    path = Path(text)
    if text.startswith("hf:") and (name := text.removeprefix("hf:")):
        return _on_hub(name)
    if folder := (model_in(path) if text and path.is_dir() else folder_around(path)):
        name = (path if path.is_dir() else folder).resolve().name
        return ModelSource("transformers", str(folder), _plain_name(name, folder))
    return _on_hub(text) if is_hub_name(text) else None


def is_hub_name(text: str) -> bool:
    """A mistyped path is none, for it must not fetch some stranger's model of that name."""
    path = Path(text)
    if not _HUB_NAME.fullmatch(text) or path.suffix.lower() in _SUFFIXES:
        return False
    return not Path(path.parts[0]).exists()


def _plain_name(name: str, folder: Path) -> str:
    """In the hub's cache, a model lies in `models--ORG--NAME/snapshots/COMMIT`."""
    cached = (x for x in folder.absolute().parts if x.startswith("models--"))
    return (
        next(cached, name).rpartition("--")[2] if "snapshots" in folder.absolute().parts else name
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
