"""Lists a compiled Triton kernel's accesses to memory, from the last form of its IR to have them.

%a = tt.load %pointers : tensor<64x32x!tt.ptr<f16>> loc(#loc7)
#loc7 = loc("demo.py":32:20)
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import triton

from tensmith.core.origin import Origin
from tensmith.runtime.observing import AccessSite
from tensmith.targets.gpu.without_gpu import compile_for

_GLOBAL_LOAD, _GLOBAL_STORE = ("GLOBAL", "LOAD"), ("GLOBAL", "STORE")
_SHARED_LOAD, _SHARED_STORE = ("SHARED", "LOAD"), ("SHARED", "STORE")

# By a pattern for an operation's line, from its name on. Dialects are renamed now and then.
_OPERATIONS = {
    r"(buffer_|descriptor_)?load |descriptor_gather ": [_GLOBAL_LOAD],
    r"(buffer_|descriptor_)?store |descriptor_scatter ": [_GLOBAL_STORE],
    r"(buffer_)?atomic_(rmw|cas) ": [_GLOBAL_LOAD, _GLOBAL_STORE],
    r"local_(load|gather)\w* ": [_SHARED_LOAD],
    r"local_(store|scatter) |local_alloc %": [_SHARED_STORE],
    r"\w*(copy_global_to_local|load_to_local|tma_gather) ": [_GLOBAL_LOAD, _SHARED_STORE],
    r"\w*(copy_local_to_global|tma_scatter) ": [_SHARED_LOAD, _GLOBAL_STORE],
    r"(warp_group_dot|tc_gen5_mma\w*) .*memdesc": [_SHARED_LOAD],  # Tensor cores read it there.
}
_OPERATION = re.compile(r"(?m)^\s*(?:%[^=]*= )?\w+\.(\w+ .*) loc\((.*)\)$")
_ALIAS = re.compile(r"(?m)^(#loc\d*) = loc\((.*)\)$")
_PLACE = re.compile(r'"([^"]*)":(\d+):(\d+)|#loc\d*')
_TRITON = str(Path(triton.__file__).parent)


def sites_for(
    fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any], target: str
) -> list[AccessSite]:
    return sites_of(compile_for(fn, args, kwargs, target))


def sites_of(compiled: Any, origins: Mapping[int, Origin] | None = None) -> list[AccessSite]:
    """A kernel's accesses. For one that we wrote, `origins` map our lines to the user's."""
    text = compiled.asm["ttgir"]
    aliases, found = dict(_ALIAS.findall(text)), list[AccessSite]()
    for operation, location in _OPERATION.findall(text):
        for pattern, accesses in _OPERATIONS.items():
            if re.match(pattern, operation):
                places = (x for x in _places(location, aliases) if not x.file.startswith(_TRITON))
                if origins is not None:
                    places = (origins[x.line] for x in places if x.line in origins)
                if place := next(places, Origin("") if origins is None else None):
                    found += [AccessSite(0, place.exact_position, *access) for access in accesses]
    return list(dict.fromkeys(found))


def _places(location: str, aliases: Mapping[str, str]) -> Iterator[Origin]:
    """The source positions in a location, a callee's before those of its call."""
    for match in _PLACE.finditer(location):
        if match[1] is None:
            yield from _places(aliases[match[0]], aliases)
        else:  # MLIR writes a byte that is not plain ASCII as a backslash and two digits.
            escaped = re.sub(
                rb"\\([0-9A-F]{2})", lambda x: bytes([int(x[1], 16)]), match[1].encode()
            )
            yield Origin("", "", escaped.decode(errors="replace"), int(match[2]), int(match[3]))
