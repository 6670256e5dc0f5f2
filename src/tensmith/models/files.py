"""Tells what a file or a folder holds, without running or unpickling any of it."""

import json
import re
import zipfile
from pathlib import Path, PurePosixPath

from tensmith.errors import TensmithError
from tensmith.runtime.tsm import is_tsm

# The files that transformers reads a model from. Any other would be passed over without a word.
_OF_A_FOLDER = re.compile(
    r"(adapter_)?config\.json|modules\.json|"
    r"(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
)
_CONFIGS = ("config.json", "modules.json", "adapter_config.json")
_PICKLE = b"\x80\x02\x8a\x0a"  # how torch.save began a file before it wrote zips
_STATE_DICT = (
    "holds weights or pickled objects, but no model's definition.\n"
    "Write a function that makes the model and loads this file, and give it as FILE.py:FACTORY. "
    "A transformers model needs its config.json, in the folder that save_pretrained wrote."
)
_TORCHSCRIPT = (
    "is a TorchScript file, which cannot be traced.\n"
    "Save the original module with torch.export.save, or export this one with "
    "torch.onnx.export(torch.jit.load(FILE), inputs, 'model.onnx', dynamo=False)."
)


def is_artifact(text: str) -> bool:
    return Path(text).suffix.lower() == ".tsm" or is_tsm(_start(Path(text)))


def is_exported(path: Path) -> bool:
    """Whether torch.export.save wrote it."""
    return not _members(path).isdisjoint(("archive_format", "serialized_exported_program.json"))


def explain_weights(path: Path) -> None:
    """Raises if this is a file that looks like a model to its user, and is none."""
    names, start = _members(path), _start(path)
    if "constants.pkl" in names:
        raise TensmithError(f"{str(path)!r} {_TORCHSCRIPT}")
    is_safetensors = path.suffix.lower() == ".safetensors" and path.is_file()
    if "data.pkl" in names or start.startswith(_PICKLE) or is_safetensors:
        raise TensmithError(f"{str(path)!r} {_STATE_DICT}")


def folder_around(path: Path) -> Path | None:
    """The model's folder that a config, weights or an ONNX file belong to."""
    is_onnx = path.suffix.lower() == ".onnx"
    if not path.is_file() or not (is_onnx or _OF_A_FOLDER.fullmatch(path.name)):
        return None
    places = [path.parent, *[path.absolute().parent.parent] * (is_onnx and _is_in_onnx(path))]
    return next(filter(_has_config, places), None)


def model_in(folder: Path) -> Path:
    """The folder itself, the snapshot in a hub cache, or the checkpoint in a Trainer's output."""
    if _has_config(folder):
        return folder
    snapshots = folder if folder.name == "snapshots" else folder / "snapshots"
    if found := sorted(filter(_has_config, snapshots.glob("*"))):
        main = snapshots.parent / "refs" / "main"
        if main.is_file() and (chosen := snapshots / main.read_text().strip()) in found:
            return chosen
        if len(found) > 1:
            raise TensmithError(f"{str(folder)!r} has several revisions: name one, as {found[0]}")
        return found[0]
    steps = {x: x.name.removeprefix("checkpoint-") for x in folder.glob("checkpoint-*")}
    if numbered := {int(n): x for x, n in steps.items() if n.isdecimal() and _has_config(x)}:
        return _best_checkpoint(numbered[max(numbered)])
    raise TensmithError(f"{str(folder)!r} is not a transformers folder: it has no config.json")


def _best_checkpoint(latest: Path) -> Path:
    """The one that the Trainer judged best, if it judged any. The folder may have moved since."""
    if not (state := latest / "trainer_state.json").is_file():
        return latest
    try:
        best = json.loads(state.read_bytes())["best_model_checkpoint"]
    except (LookupError, TypeError, ValueError) as error:
        raise TensmithError(f"{state} is damaged ({error}): name a checkpoint's folder") from None
    chosen = latest.parent / PurePosixPath(str(best).replace("\\", "/")).name
    return chosen if best and _has_config(chosen) else latest


def _is_in_onnx(path: Path) -> bool:
    return path.absolute().parent.name == "onnx"


def _has_config(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _CONFIGS)


def _start(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(64)


def _members(path: Path) -> set[str]:
    """The last part of each name in a zip."""
    if not _start(path).startswith(b"PK"):
        return set()
    try:
        with zipfile.ZipFile(path) as archive:
            return {name.rpartition("/")[2] for name in archive.namelist()}
    except zipfile.BadZipFile:
        return set()
