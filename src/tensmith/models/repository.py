"""The files of a transformers model, in a folder or on the Hugging Face hub."""

import contextlib
import json
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

from tensmith.core.lfs import refuse_lfs_pointer
from tensmith.errors import TensmithError

_WEIGHTS = [x + y for x in ("model.safetensors", "pytorch_model.bin") for y in ("", ".index.json")]


class NotCached(TensmithError):
    """Offline mode is on, and the cache knows neither a file nor that there is none."""


class NoSuchModel(TensmithError):
    """The hub has answered, and has no such model."""


class Repository:
    """A model's files. On the hub, all come from the same commit as the first."""

    def __init__(self, location: str, revision: str | None = None) -> None:
        self.location, self.revision = location, revision
        self.snapshot: Path | None = None  # the cache's folder for that commit
        if Path(location).is_dir():
            return
        self.snapshot = self._find_snapshot()
        self.revision = self.snapshot.name

    def file(self, folder: str, name: str, must_know: bool = True) -> Path | None:
        """A file's path, or None if it is absent or, offline and without `must_know`, may be."""
        relative = PurePosixPath(folder, name)
        if relative.is_absolute() or ".." in relative.parts:
            raise TensmithError(f"{self.location} refers to {folder!r}, which is outside it")
        if self.snapshot is None:
            path = Path(self.location, relative)
            refuse_lfs_pointer(path)
            return path if path.is_file() else None
        try:
            found = self._download(str(relative))
        except NotCached:
            if must_know:
                raise
            return None
        if found is None:
            _record_absence(self.snapshot, relative)
        return found

    def json(self, folder: str, name: str, must_know: bool = True) -> Any:
        """The file's contents, or None where there is no such file."""
        path = self.file(folder, name, must_know)
        try:
            return path and json.loads(path.read_bytes())
        except ValueError as error:
            raise TensmithError(f"{path} is not JSON: {error}") from None

    def has_weights(self) -> bool:
        """For PyTorch. A model with a pipeline may have them in a folder of their own."""
        modules = self.json("", "modules.json", must_know=False) or [{}]
        return any(self.file(modules[0].get("path", ""), x, must_know=False) for x in _WEIGHTS)

    def onnx_file(self) -> Path | None:
        """The model in float32, or else the only ONNX file in a folder."""
        for folder in ("", "onnx"):
            if found := self.file(folder, "model.onnx", must_know=False):
                self.file(folder, "model.onnx_data", must_know=False)  # Optimum's external data
                return found
        files = [x for y in ("*.onnx", "onnx/*.onnx") for x in Path(self.location).glob(y)]
        if len(files) > 1:
            raise TensmithError(f"{self.location} has several ONNX files: name one, as {files[0]}")
        return next(iter(files), None)

    def options(self, folder: str) -> dict[str, Any]:
        """The keyword arguments for transformers' `from_pretrained`."""
        return {"subfolder": folder, "revision": self.revision, "trust_remote_code": False}

    def refuse_lfs_pointers(self, folder: str, *patterns: str) -> None:
        """Explains a failure by LFS pointers, which are harmless for files not needed."""
        for pattern in patterns if self.snapshot is None else ():
            for path in sorted(Path(self.location, folder).glob(pattern)):
                refuse_lfs_pointer(path)

    def _find_snapshot(self) -> Path:
        unknown = None
        for name in ("config.json", "modules.json", "adapter_config.json"):
            try:
                if path := self._download(name):
                    return path.parent
            except NotCached as error:
                unknown = unknown or error
        at = f" at the revision {self.revision!r}" if self.revision else ""
        raise unknown or NoSuchModel(
            f"the hub has no transformers model {self.location}{at}: there is no config.json"
        )

    def _download(self, name: str) -> Path | None:
        try:
            return Path(hf_hub_download(self.location, name, revision=self.revision))
        except LocalEntryNotFoundError as error:
            # A mirror's plain 404 lacks the header by which the library knows a missing file.
            if getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404:
                return None
            # The cache also remembers the files that the hub lacked.
            if try_to_load_from_cache(self.location, name, revision=self.revision) is None:
                raise self._not_cached(name) from None
        except EntryNotFoundError:
            pass
        return None

    def _not_cached(self, name: str) -> TensmithError:
        """Only offline mode may do without a file: a failed request must not change the model."""
        at = f"@{self.revision}" if self.revision else ""
        problem = f"the cache lacks {name} of {self.location}{at}"
        if constants.HF_HUB_OFFLINE:
            return NotCached(f"{problem}: run this command once without HF_HUB_OFFLINE")
        return TensmithError(
            f"the hub is out of reach, and {problem}: "
            "try again, or set HF_HUB_OFFLINE=1 to use what is cached"
        )


def _record_absence(snapshot: Path, relative: PurePosixPath) -> None:
    """Marks a file absent in the cache, for offline runs. The library skips it for a mirror."""
    marker = snapshot.parents[1] / ".no_exist" / snapshot.name / relative
    with contextlib.suppress(OSError):  # The cache may be read-only.
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()


def refusal(repository: Repository, what: str) -> TensmithError:
    return TensmithError(
        f"{repository.location} has {what}, which Tensmith does not reproduce.\n"
        "Load it yourself in a function, and give that as FILE.py:FACTORY."
    )
