"""From a Generator's source to its artifact: a saved file, a cached build or a new one."""

import importlib.metadata
import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensmith.core.extras import require
from tensmith.core.progress import log
from tensmith.errors import TensmithError
from tensmith.runtime.artifact import Artifact
from tensmith.runtime.tsm import read_artifact

if TYPE_CHECKING:
    from tensmith.models.repository import Repository

PRECISIONS = ("fp32", "bf16", "int8", "int4")


def artifact_for(source: Any, tokenizer: Any, precision: str | None, target: str) -> Artifact:
    if precision not in (None, *PRECISIONS):
        raise TensmithError(f"precision must be one of {', '.join(PRECISIONS)}, got {precision!r}")
    name = os.fsdecode(source) if isinstance(source, str | os.PathLike) else None
    if name is not None and tokenizer is not None:
        raise TensmithError("tokenizer= goes only with a transformers model: a file has its own")
    if name is not None and name.lower().endswith(".tsm"):
        return read_artifact(name)
    for package in ("torch", "transformers"):
        require(package, "hf", "compiling a language model")
    if name is None:
        from tensmith.tasks.compiling import compile_own

        return compile_own(source, tokenizer, precision, target)
    return _from_files(name, precision, target)


def _from_files(name: str, precision: str | None, target: str) -> Artifact:
    """It imports PyTorch only if the cache lacks the build."""

    def build(load: Callable[[Any], Any]) -> Artifact:
        log.info("Loading the model")
        from tensmith.models.language import loading
        from tensmith.tasks.compiling import compile_model

        return compile_model(load(loading), precision, target)

    if name.lower().endswith(".gguf"):
        path = Path(name).absolute()
        if not path.is_file():
            raise TensmithError(f"there is no file {name!r}")
        return _cached([path], precision, target, partial(build, lambda x: x.from_gguf(path)))
    places = [_repository(name)]
    if settings := places[0].json("", "adapter_config.json", must_know=False):
        if not (base := settings.get("base_model_name_or_path")):
            raise TensmithError(f"the adapter {name} does not name its base_model_name_or_path")
        places.insert(0, _repository(base, settings.get("revision")))
    # A snapshot's name is its commit, and its files come as they are needed.
    stamps = [y for x in places for y in ([str(x.snapshot)] if x.snapshot else _files(x.location))]
    return _cached(stamps, precision, target, partial(build, lambda x: x.from_repository(*places)))


def _repository(name: str, revision: str | None = None) -> "Repository":
    from tensmith.models.blame import blaming
    from tensmith.models.repository import Repository

    location = name.removeprefix("hf:")
    if not Path(location).is_dir():
        if location.startswith((".", "/", "~")) or Path(location).exists():
            raise TensmithError(f"{name!r} is not a model's folder, a .gguf file or a .tsm file")
        location, _, pinned = location.partition("@")
        revision = pinned or revision
    with blaming(f"cannot find {name}"):
        return Repository(location, revision)


def _files(folder: str | Path) -> list[Path]:
    return sorted(x for x in Path(folder).absolute().iterdir() if x.is_file())


def _cached(
    sources: Iterable[Path | str], precision: str | None, target: str, build: Callable[[], Artifact]
) -> Artifact:
    from tensmith.targets.cpu.build_cache import CachedBuild

    versions = [importlib.metadata.version(x) for x in ("torch", "transformers")]
    place = CachedBuild([*sources, repr((versions, precision, target))])
    return place.get() or place.put(build())
