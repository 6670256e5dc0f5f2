"""From a task's source to its artifact: a saved file, a cached build or a new one."""

import importlib.metadata
import importlib.util
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensmith.core.extras import require
from tensmith.core.progress import log
from tensmith.errors import TensmithError
from tensmith.models.files import is_artifact
from tensmith.models.sources import locate
from tensmith.runtime.artifact import Artifact
from tensmith.runtime.tsm import read_artifact

if TYPE_CHECKING:
    from tensmith.models.repository import Repository

PRECISIONS = ("fp32", "bf16", "int8", "int4")
_COMPILERS = ("torch", "transformers", "timm", "onnx")  # whose versions a build depends on


@dataclass(frozen=True)
class Order:
    """What is to be built."""

    task: str
    precision: str | None = None
    target: str = "native"
    options: Mapping[str, Any] = field(default_factory=dict)  # that only this task has


def artifact_for(source: Any, order: Order) -> Artifact:
    if order.precision not in (None, *PRECISIONS):
        raise TensmithError(
            f"precision must be one of {', '.join(PRECISIONS)}, got {order.precision!r}"
        )
    if isinstance(source, Artifact):
        return source
    if not isinstance(source, str | os.PathLike):
        if order.task != "generator":
            raise TensmithError(f"expected a model's name or path, got {type(source).__name__}")
        _require_torch()
        from tensmith.tasks.compiling.language import compile_own

        return compile_own(source, order)
    if "tokenizer" in order.options:
        raise TensmithError("tokenizer= goes only with a transformers model: a file has its own")
    if is_artifact(name := os.fsdecode(source)):
        if order.options:
            raise TensmithError(
                f"a saved file is compiled already: leave out {min(order.options)}="
            )
        return read_artifact(name)
    if name.lower().endswith(".gguf") and order.task == "generator":
        if not (path := Path(name).absolute()).is_file():
            raise TensmithError(f"there is no file {name!r}")
        return _cached([path], order, partial(_from_gguf, path, order))
    return _from_repository(name, order)


def task_of(name: str) -> str:
    """The task that a model's own files say it is for."""
    if name.lower().endswith(".gguf"):
        return "generator"
    repository = find_repository(name)[0]
    if adapter := repository.json("", "adapter_config.json", must_know=False):
        return task_of(_base_of(repository, adapter))
    from tensmith.models.kinds import kind_of

    if task := kind_of(repository):
        return task
    raise TensmithError(
        f"there is no task for {repository.location}: "
        "`tensmith compile` makes a file that takes its tensors"
    )


def find_repository(name: str, revision: str | None = None) -> tuple["Repository", Path | None]:
    """Also the ONNX file in it, if that is what was named."""
    require("huggingface_hub", "text", "reading a model's files")
    from tensmith.models.blame import blaming
    from tensmith.models.repository import Repository

    source, file = locate(name)
    with blaming(f"cannot find {name}"):
        return Repository(source.location, source.revision or revision), file


def _from_repository(name: str, order: Order) -> Artifact:
    """It imports the compiler only if the cache lacks the build."""
    repository, onnx = find_repository(name)
    places = [repository]
    adapter = repository.json("", "adapter_config.json", must_know=False)
    if adapter and order.task == "generator":
        base = find_repository(_base_of(repository, adapter), adapter.get("revision"))[0]
        places.insert(0, base)
    # A snapshot's name is its commit, and its files come as they are needed.
    stamps = [y for x in places for y in ([str(x.snapshot)] if x.snapshot else _files(x.location))]
    return _cached([*stamps, str(onnx)], order, partial(_compile, places, onnx, order))


def _compile(places: list["Repository"], onnx: Path | None, order: Order) -> Artifact:
    log.info("Loading the model")
    repository, has_torch = places[-1], all(map(importlib.util.find_spec, _COMPILERS[:2]))
    is_encoder = order.task not in ("generator", "transcriber")
    if onnx or (len(places) == 1 and not (has_torch and repository.has_weights())):
        onnx = onnx or repository.onnx_file()
    if onnx and is_encoder:
        require("onnx", "onnx", "compiling an ONNX model")
        from tensmith.tasks.compiling.onnx import compile_onnx

        return compile_onnx(repository, onnx, order)
    if onnx and has_torch:
        raise TensmithError(
            f"a {order.task.title()} is compiled from a transformers model, and not from "
            f"{onnx.name}: name the model that it was exported from"
        )
    _require_torch()
    if is_encoder:
        from tensmith.tasks.compiling.encoders import compile_encoder

        return compile_encoder(repository, order)
    if order.task == "transcriber":
        from tensmith.tasks.compiling.speech import compile_transcriber

        return compile_transcriber(repository, order)
    from tensmith.models.language.loading import from_repository
    from tensmith.tasks.compiling.language import compile_model

    return compile_model(from_repository(*places), order)


def _from_gguf(path: Path, order: Order) -> Artifact:
    log.info("Loading the model")
    _require_torch()
    from tensmith.models.language.loading import from_gguf
    from tensmith.tasks.compiling.language import compile_model

    return compile_model(from_gguf(path), order)


def _require_torch() -> None:
    for package in _COMPILERS[:2]:
        require(package, "hf", "compiling a transformers model")


def _base_of(repository: "Repository", adapter: Mapping[str, Any]) -> str:
    if not (base := adapter.get("base_model_name_or_path")):
        raise TensmithError(
            f"the adapter {repository.location} does not name its base_model_name_or_path"
        )
    return str(base)


def _files(folder: str) -> list[Path]:
    """With those of the folders in it, where a pipeline has its modules."""
    root = Path(folder).absolute()
    found = (x for pattern in ("*", "[!.]*/*") for x in root.glob(pattern))
    return sorted(x for x in found if x.is_file() and x.suffix != ".tsm")


def _cached(sources: Iterable[Path | str], order: Order, build: Callable[[], Artifact]) -> Artifact:
    from tensmith.targets.cpu.build_cache import CachedBuild

    if "calibration" in order.options:
        return build()
    installed = {
        x: importlib.metadata.version(x) for x in _COMPILERS if importlib.util.find_spec(x)
    }
    place = CachedBuild([*sources, repr((installed, order))])
    return place.get() or place.put(build())
