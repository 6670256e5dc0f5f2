"""The files of a transformers model, in a folder or on the Hugging Face hub."""

import json
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

from tensmith.errors import TensmithError


@dataclass(frozen=True)
class Repository:
    location: str

    def file(self, folder: str, name: str) -> Path | None:
        """None where the model is known not to have this file."""
        relative = PurePosixPath(folder, name)
        if relative.is_absolute() or ".." in relative.parts:
            raise TensmithError(f"{self.location} refers to {folder!r}, which is outside it")
        if Path(self.location).is_dir():
            path = Path(self.location, relative)
            return path if path.is_file() else None
        try:
            return Path(hf_hub_download(self.location, str(relative)))
        except LocalEntryNotFoundError as error:
            # A mirror's plain 404 lacks the header by which the library knows a missing file.
            if getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404:
                return None
            # The hub is out of reach, but the cache also remembers the files that it lacked.
            if try_to_load_from_cache(self.location, str(relative)) is None:
                raise TensmithError(
                    f"the hub is out of reach, and the cache lacks {relative} of {self.location}"
                ) from None
        except EntryNotFoundError:
            pass
        return None

    def json(self, folder: str, name: str) -> Any:
        """The file's contents, or None where there is no such file."""
        path = self.file(folder, name)
        try:
            return path and json.loads(path.read_bytes())
        except ValueError as error:
            raise TensmithError(f"{path} is not JSON: {error}") from None
