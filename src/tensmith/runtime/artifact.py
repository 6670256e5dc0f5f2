"""A compiled model, and the `.tsm` file that holds one. docs/artifact.md describes the format."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from tensmith.errors import CompilerBug, TensmithError
from tensmith.runtime.container import Malformed, Members, starts_with_member, write_members
from tensmith.runtime.encoding import brackets, fields_of, from_json
from tensmith.runtime.files import mapped, replacing
from tensmith.runtime.manifest import Manifest, Plan
from tensmith.runtime.mapping import WatchedFile
from tensmith.runtime.memory import ALIGNMENT, address_of
from tensmith.runtime.observing import AccessSite
from tensmith.runtime.signature import fixed_bytes
from tensmith.runtime.validation import check_manifest, check_plan

FORMAT_VERSION = 3
MAX_MANIFEST_BYTES = 32 << 20
MAX_MANIFEST_NESTING = 100
MAX_VARIANTS = 64
MAX_CODE_BYTES = 256 << 20

# A true manifest spends more than 16 bytes on each list and dict. Parsed, each takes up to 200.
_MAX_CONTAINERS = MAX_MANIFEST_BYTES // 16
_MANIFEST = "tensmith.json"
_WEIGHTS = "weights.bin"
_TOO_DEEP = f"its manifest nests deeper than the limit of {MAX_MANIFEST_NESTING}"


@dataclass(frozen=True)
class Code:
    """A model's native code for one instruction set."""

    isa: str
    system: str
    architecture: str
    features: tuple[str, ...]  # that the CPU must have, as `host.features` names them
    library: bytes = field(repr=False)
    pool: bytes = field(repr=False)
    plan: Plan | None = field(default=None, repr=False)  # if it is not the manifest's


@dataclass(frozen=True)
class Counting:
    """A twin of the code that counts the bytes at each site, while it is profiled."""

    code: Code
    sites: tuple[AccessSite, ...]


@dataclass(frozen=True, eq=False)
class Artifact:
    manifest: Manifest
    code: tuple[Code, ...]  # the best variant first
    weights: np.ndarray
    state: tuple[bytes | memoryview, ...] = ()  # the values to start from
    counting: Counting | None = None  # It is never saved.
    file: WatchedFile | None = None  # if the weights and the state are views of one

    def __post_init__(self) -> None:
        weights = self.weights
        dense = weights.dtype == np.uint8 and weights.ndim == 1 and weights.flags.c_contiguous
        if not dense or (weights.size and address_of(weights) % ALIGNMENT):
            raise CompilerBug("weights must be one run of bytes, such as `aligned_bytes` gives")


@dataclass(frozen=True)
class _Variant:
    isa: str
    system: str
    architecture: str
    features: tuple[str, ...]


@dataclass(frozen=True)
class _Contents:
    """What tensmith.json holds."""

    format: int
    code: tuple[_Variant, ...]
    model: Manifest


def write_artifact(artifact: Artifact, path: str | os.PathLike[str]) -> None:
    """Saves a model. If that fails or is interrupted, the folder is left as it was."""
    name = _quoted(path)
    try:
        members = _members_of(artifact, name)
        # Each variant is mostly the others over again, and only one of them will be loaded.
        deflated = [x for x in members if x.startswith("code/") and len(artifact.code) > 1]
        with replacing(path) as file:
            write_members(file, members, deflated)
    except Malformed as error:
        raise TensmithError(f"cannot write {name}: {error}") from None
    except OSError as error:
        reason = "its folder does not exist" if isinstance(error, FileNotFoundError) else None
        raise TensmithError(f"cannot write {name}: {reason or error.strerror}") from None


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
    if not starts_with_member(data, _MANIFEST):
        raise TensmithError(f"{name} is not a Tensmith model (a .tsm file)")
    try:
        members = Members(data)
        _check_sizes({_MANIFEST: members.size(_MANIFEST)})
        contents = _parse(bytes(members.read(_MANIFEST)), name)
        code = tuple(_read_code(members, contents))
        specs = contents.model.state
        state = tuple(members.read(f"state/{index}.bin") for index in range(len(specs)))
        if list(map(len, state)) != [fixed_bytes(spec) for spec in specs]:
            raise Malformed("its state does not match its manifest")
        weights = np.frombuffer(members.read(_WEIGHTS), np.uint8)
    except Malformed as error:
        raise TensmithError(f"{name} is damaged: {error}") from None
    file = data.obj if isinstance(data.obj, WatchedFile) else None
    if file is not None:
        file.name, file.checksums = name, members.checksums
        file.check()
    return Artifact(contents.model, code, weights, state, file=file)


def _quoted(path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TensmithError(f"expected the path of a .tsm file, got {type(path).__name__}")
    text = os.fsdecode(path)
    if not text or "\0" in text:
        raise TensmithError(f"{text!r} is not a valid path")
    return repr(text)


def _members_of(artifact: Artifact, name: str) -> dict[str, bytes | memoryview]:
    """In the oldest format that holds them. What could not be read is never written."""
    variants = tuple(
        _Variant(code.isa, code.system, code.architecture, code.features) for code in artifact.code
    )
    is_plain = len(variants) == 1 and artifact.code[0].plan is None
    version = 3 if artifact.manifest.assumptions else 1 if is_plain else 2
    text = _spelled(_Contents(version, variants, artifact.manifest))
    members: dict[str, bytes | memoryview] = {_MANIFEST: text}
    for index, code in enumerate(artifact.code):
        members[f"code/{index}/model.so"] = code.library
        is_repeated = index and code.pool == artifact.code[index - 1].pool
        members[f"code/{index}/pool.so"] = b"" if is_repeated else code.pool
        if version > 1:
            members[f"code/{index}/plan.json"] = _spelled(code.plan)
    _check_sizes({member: len(data) for member, data in members.items()})
    _parse(text, name)
    members |= {f"state/{index}.bin": data for index, data in enumerate(artifact.state)}
    return members | {_WEIGHTS: artifact.weights.data}


def _read_code(members: Members, contents: _Contents) -> Iterator[Code]:
    names = [
        [f"code/{index}/{part}" for part in ("model.so", "pool.so", "plan.json")]
        for index in range(len(contents.code))
    ]
    _check_sizes({x: members.size(x) for x in chain([_MANIFEST], *names) if x in members})

    def read(name: str) -> bytes:
        return bytes(members.read(name, may_be_deflated=contents.format > 1))

    pool = b""
    for variant, (library, own_pool, plan) in zip(contents.code, names, strict=True):
        pool = read(own_pool) or pool
        document = _document(read(plan)) if contents.format > 1 else None
        own_plan = None if document is None else from_json(Plan, document)
        if own_plan is not None:
            check_plan(own_plan)
        yield Code(**fields_of(variant), library=read(library), pool=pool, plan=own_plan)


def _check_sizes(sizes: Mapping[str, int]) -> None:
    for what, suffix, limit in (
        ("manifest", ".json", MAX_MANIFEST_BYTES),
        ("code", ".so", MAX_CODE_BYTES),
    ):
        if sum(size for name, size in sizes.items() if name.endswith(suffix)) > limit:
            raise Malformed(f"its {what} is over the limit of {limit >> 20} MiB")


def _spelled(record: object) -> bytes:
    try:
        return json.dumps(record, default=fields_of, separators=(",", ":")).encode()
    except RecursionError:
        raise Malformed(_TOO_DEEP) from None


def _document(text: bytes) -> object:
    containers, depth = brackets(text)
    if depth > MAX_MANIFEST_NESTING:
        raise Malformed(_TOO_DEEP)
    if containers > _MAX_CONTAINERS:
        raise Malformed("its manifest has too many lists and dicts")
    try:
        return json.loads(text.decode())
    except ValueError:
        raise Malformed("its manifest is not JSON") from None


def _parse(text: bytes, name: str) -> _Contents:
    document = _document(text)
    version = document.get("format") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise Malformed("its manifest has no format version")
    if version > FORMAT_VERSION:
        raise TensmithError(
            f"{name} has format version {version}, newer than the {FORMAT_VERSION} that this "
            "Tensmith reads: upgrade Tensmith"
        )
    contents = from_json(_Contents, document)
    if not 1 <= len(contents.code) <= MAX_VARIANTS:
        raise Malformed(f"it must have from 1 to {MAX_VARIANTS} variants of its code")
    check_manifest(contents.model)
    return contents
