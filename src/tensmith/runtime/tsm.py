"""Reads and writes `.tsm` files. docs/artifact.md describes the format."""

import functools
import io
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from tensmith.core.trees import entry_of
from tensmith.errors import TensmithError
from tensmith.runtime import migration
from tensmith.runtime.artifact import ABI_VERSION, Artifact, Code, EntryPoint, PackedWeight
from tensmith.runtime.container import Malformed, Members, starts_with_member, write_members
from tensmith.runtime.encoding import MAX_JSON_BYTES, from_json, parse_json, to_json
from tensmith.runtime.files import mapped, replacing
from tensmith.runtime.manifest import Plan, Signature, TensorSpec
from tensmith.runtime.mapping import WatchedFile
from tensmith.runtime.memory import ALIGNMENT
from tensmith.runtime.signature import as_array, dtype_of, fixed_bytes
from tensmith.runtime.threads import MAX_THREADS
from tensmith.runtime.validation import check_plan, check_signature

FORMAT_VERSION = 3
MAX_VARIANTS = 64
MAX_CODE_BYTES = MAX_ATTACHED_BYTES = 256 << 20

_MANIFEST = "tensmith.json"
_WEIGHTS = "weights.bin"
# A reader that ignored one of these fields of a signature would leave out an argument of the code.
_FEATURES = {"random": "draws", "rooms": "rooms"}


@dataclass(frozen=True)
class _WeightRecord:
    names: tuple[str, ...]
    dtype: str
    shape: tuple[int, ...]
    offset: int


@dataclass(frozen=True)
class _CodeRecord:
    isa: str
    system: str
    architecture: str
    features: tuple[str, ...]
    folder: str  # of its members
    weights: tuple[int, ...] = ()  # positions in the manifest's
    abi: int = ABI_VERSION


@dataclass(frozen=True)
class _EntryRecord:
    name: str
    signature: Signature
    variants: tuple[_CodeRecord, ...]


@dataclass(frozen=True)
class _Manifest:
    format: int
    entries: tuple[_EntryRecord, ...]
    weights: tuple[_WeightRecord, ...] = ()
    state: tuple[str, ...] = ()  # the names of what does not start as zeros
    threads: int | None = None
    requires: tuple[str, ...] = ()  # features that a reader must not ignore
    attachments: tuple[str, ...] = ()  # their names


def write_artifact(artifact: Artifact, path: str | os.PathLike[str]) -> None:
    """Saves a model. If that fails or is interrupted, the folder is left as it was."""
    name = _quoted(path)
    try:
        with replacing(path) as file:
            _write(artifact, file)
    except Malformed as error:
        raise TensmithError(f"cannot write {name}: {error}") from None
    except OSError as error:
        reason = "its folder does not exist" if isinstance(error, FileNotFoundError) else None
        raise TensmithError(f"cannot write {name}: {reason or error.strerror}") from None


def artifact_bytes(artifact: Artifact) -> bytes:
    _write(artifact, file := io.BytesIO())
    return file.getvalue()


def _write(artifact: Artifact, file: BinaryIO) -> None:
    members = _members_of(artifact)
    # Each variant is mostly the others over again, and only one of them will be loaded.
    has_variants = any(len(entry.variants) > 1 for entry in artifact.entries.values())
    folders = ("code/", "attachments/") if has_variants or artifact.attachments else ()
    write_members(file, members, [x for x in members if x.startswith(folders)])


def is_tsm(start: bytes | memoryview) -> bool:
    """By a file's first bytes."""
    return starts_with_member(memoryview(start), _MANIFEST)


def read_artifact(path: str | os.PathLike[str]) -> Artifact:
    """Reads and checks a saved model, for any machine. It runs none of the code."""
    return parse_artifact(*map_artifact(path))


def map_artifact(path: str | os.PathLike[str]) -> tuple[memoryview, str]:
    """A file's bytes, unchecked, and what errors call it."""
    name = _quoted(path)
    try:
        return mapped(path, WatchedFile), name
    except OSError as error:
        raise TensmithError(f"cannot read {name}: {error.strerror}") from None


def parse_artifact(data: memoryview, name: str) -> Artifact:
    """Checks the bytes of a file, which must be aligned. Weights and state are views of them."""
    if not is_tsm(data):
        raise TensmithError(f"{name} is not a Tensmith model (a .tsm file)")
    try:
        members = Members(data)
        _check_sizes(members.sizes)
        document, old_plan = _versioned(bytes(members.read(_MANIFEST)), name), None
        if document["format"] in migration.VERSIONS:
            document, old_plan = migration.upgrade(document, members.size(_WEIGHTS))
        manifest = _checked(document)
        blob = np.frombuffer(members.read(_WEIGHTS), np.uint8)
        weights = [_weight(record, blob) for record in manifest.weights]
        entries = dict(_read_entries(members, manifest, weights, old_plan))
        specs = Artifact(entries).state_specs
        state = {
            x: _state(members.read(f"state/{n}.bin"), specs[x])
            for n, x in enumerate(manifest.state)
        }
        attachments = {
            x: bytes(members.read(f"attachments/{n}.data", may_be_deflated=True))
            for n, x in enumerate(dict.fromkeys(manifest.attachments))
        }
    except Malformed as error:
        raise TensmithError(f"{name} is damaged: {error}") from None
    file = data.obj if isinstance(data.obj, WatchedFile) else None
    if file is not None:
        file.name, file.checksums = name, members.checksums
        file.check()
    return Artifact(entries, state, manifest.threads, file, attachments)


def _quoted(path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TensmithError(f"expected the path of a .tsm file, got {type(path).__name__}")
    text = os.fsdecode(path)
    if not text or "\0" in text:
        raise TensmithError(f"{text!r} is not a valid path")
    return repr(text)


def _members_of(artifact: Artifact) -> dict[str, Sequence[bytes | memoryview]]:
    """Each in pieces, so that the weights are not copied. What could not be read is refused."""
    block, weights = artifact.weights, dict[_WeightRecord, int]()

    def number_of(x: PackedWeight) -> int:
        record = _WeightRecord(x.names, x.dtype, x.shape, block.offset_of(x))
        return weights.setdefault(record, len(weights))

    code: dict[str, bytes] = {}
    entries, pool = [], b""
    for number, (key, entry) in enumerate(artifact.entries.items()):
        variants = list[_CodeRecord]()
        for x in entry.variants:
            folder, own = f"code/{number}/{len(variants)}", tuple(map(number_of, x.weights))
            variants.append(
                _CodeRecord(x.isa, x.system, x.architecture, x.features, folder, own, x.abi)
            )
            code[f"{folder}/model.so"], code[f"{folder}/plan.json"] = x.library, to_json(x.plan)
            code[f"{folder}/pool.so"], pool = b"" if x.pool == pool else x.pool, x.pool
            check_plan(x.plan)
        entries.append(_EntryRecord(key, entry.signature, tuple(variants)))
    state = {
        k: np.ascontiguousarray(x).reshape(-1).view(np.uint8) for k, x in artifact.state.items()
    }
    state = {key: data for key, data in state.items() if data.any()}
    requires = tuple(
        feature
        for feature, field in _FEATURES.items()
        if any(getattr(x.signature, field) for x in entries)
    )
    manifest = _Manifest(
        *(FORMAT_VERSION, tuple(entries), tuple(weights), tuple(state), artifact.threads),
        *(requires, tuple(artifact.attachments)),
    )
    attached = {f"attachments/{n}.data": x for n, x in enumerate(artifact.attachments.values())}
    small = {_MANIFEST: to_json(manifest), **code, **attached}
    _check_sizes({member: len(data) for member, data in small.items()})
    _checked(parse_json(small[_MANIFEST]))
    return {
        **{member: [data] for member, data in small.items()},
        **{f"state/{n}.bin": [data.data] for n, data in enumerate(state.values())},
        _WEIGHTS: block.pieces,
    }


def _read_entries(
    members: Members, manifest: _Manifest, weights: Sequence[PackedWeight], old_plan: object
) -> Iterator[tuple[str, EntryPoint]]:
    def read(name: str) -> bytes:
        return bytes(members.read(name, may_be_deflated=manifest.format > 1))

    def plan_from(document: object) -> Plan:
        check_plan(plan := from_json(Plan, document))
        return plan

    pool, shared_plan = b"", functools.cache(lambda: plan_from(old_plan))
    for entry in manifest.entries:
        variants = []
        for x in entry.variants:
            library, pool = read(f"{x.folder}/model.so"), read(f"{x.folder}/pool.so") or pool
            document = parse_json(read(f"{x.folder}/plan.json")) if manifest.format > 1 else None
            plan = shared_plan() if document is None else plan_from(document)
            own = tuple(weights[number] for number in x.weights)
            variants.append(
                Code(x.isa, x.system, x.architecture, x.features, library, pool, plan, own, x.abi)
            )
        yield entry.name, EntryPoint(entry.signature, tuple(variants))


def _weight(record: _WeightRecord, blob: np.ndarray) -> PackedWeight:
    size = math.prod(record.shape) * dtype_of(TensorSpec("a weight", record.dtype, ())).itemsize
    if record.offset % ALIGNMENT or not 0 <= record.offset <= record.offset + size <= blob.size:
        raise Malformed("its weights do not match its manifest")
    return PackedWeight(record.names, record.dtype, record.shape, blob[record.offset :][:size])


def _state(data: memoryview, spec: TensorSpec) -> np.ndarray:
    if len(data) != fixed_bytes(spec):
        raise Malformed("its state does not match its manifest")
    return as_array(data, spec)


def _check_sizes(sizes: Mapping[str, int]) -> None:
    for what, suffix, limit in (
        ("manifest", ".json", MAX_JSON_BYTES),
        ("code", ".so", MAX_CODE_BYTES),
        ("attached data", ".data", MAX_ATTACHED_BYTES),
    ):
        if sum(size for name, size in sizes.items() if name.endswith(suffix)) > limit:
            raise Malformed(f"its {what} is over the limit of {limit >> 20} MiB")


def _versioned(text: bytes, name: str) -> dict[str, object]:
    document = parse_json(text)
    version = document.get("format") if isinstance(document, dict) else None
    if not isinstance(document, dict) or type(version) is not int or version < 1:
        raise Malformed("its manifest has no format version")
    if version > FORMAT_VERSION:
        raise TensmithError(
            f"{name} has format version {version}, newer than the {FORMAT_VERSION} that this "
            "Tensmith reads: upgrade Tensmith"
        )
    needed = document.get("requires")  # first, for it may change what the rest means
    if isinstance(needed, list):
        needed = [x for x in needed if x not in tuple(_FEATURES)]
    if needed:
        listed = json.dumps(needed)[:200]
        raise TensmithError(f"{name} needs {listed}, which this Tensmith lacks: upgrade Tensmith")
    return document


def _checked(document: object) -> _Manifest:
    manifest = from_json(_Manifest, document)
    names, specs = [entry.name for entry in manifest.entries], dict[str, TensorSpec]()
    folders = [code.folder for entry in manifest.entries for code in entry.variants]
    is_repeated = len(set(names)) < len(names) or len(set(folders)) < len(folders)
    is_whole = names and set(map(entry_of, names)) <= set(names)  # A further trace needs a first.
    if not is_whole or is_repeated or not all(map(str.isprintable, folders)):  # Errors quote them.
        raise Malformed("its manifest has invalid entries")
    for entry in manifest.entries:
        check_signature(entry.signature)
        if not 1 <= len(entry.variants) <= MAX_VARIANTS:
            raise Malformed(f"it must have from 1 to {MAX_VARIANTS} variants of its code")
        for code in entry.variants:
            is_known = code.abi == ABI_VERSION or (code.abi, len(code.weights)) == (1, 1)
            if not is_known or not all(0 <= n < len(manifest.weights) for n in code.weights):
                raise Malformed("its manifest has an invalid variant of the code")
        if any(specs.setdefault(spec.name, spec) != spec for spec in entry.signature.state):
            raise Malformed("its manifest has invalid state")
    if len(specs.keys() & manifest.state) < len(manifest.state):
        raise Malformed("its manifest has invalid state")
    if not all(
        len(x.shape) <= 64 and all(0 <= n < 1 << 63 for n in x.shape) for x in manifest.weights
    ):
        raise Malformed("its weights do not match its manifest")
    if manifest.threads is not None and not 1 <= manifest.threads <= MAX_THREADS:
        raise Malformed("its manifest has an impossible number of threads")
    return manifest
