"""Damages a .tsm file in many ways. It is a program of its own, so that its memory can be capped.

Whatever the bytes, reading gives an artifact that can be inspected, or a TensmithError of one line.
"""

import contextlib
import io
import json
import random
import re
import resource
import signal
import struct
import sys
import zipfile
from collections import Counter
from pathlib import Path

from tensmith import TensmithError, cli
from tensmith.runtime.container import MAX_MEMBERS, write_members
from tensmith.runtime.encoding import MAX_JSON_BYTES
from tensmith.runtime.tsm import MAX_CODE_BYTES, read_artifact

MANIFEST = "tensmith.json"
NUMBERS = [0, 1, -1, 63, 2**16 - 1, 2**31, 2**32 - 1, 2**59, 2**63 - 1, 2**63, 2**64 - 1, 10**400]
OTHERS = [None, True, 1.5, float("nan"), "", "n", "O", "bool", "a\n\ud800[/]", [], {}, [[]]]
SHAPES = [[2**31] * 40, [0, 2**62, 2**62], [1] * 65, [0], ["n", 2**58]]


def members_of(file):
    with zipfile.ZipFile(io.BytesIO(file)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def rebuilt(file, changes, deflated=None):
    """With checksums that fit. A change to None removes the member."""
    members = members_of(file)
    if deflated is None:
        is_deflating = json.loads(members[MANIFEST])["format"] > 1
        deflated = [name for name in members if is_deflating and name.startswith("code/")]
    members = {name: [data] for name, data in (members | changes).items() if data is not None}
    write_members(output := io.BytesIO(), members, deflated)
    return output.getvalue()


def truncate(file, chance):
    """The first bytes and the small cuts get their share, however large the file is."""
    start = chance.randrange(chance.choice([len(file), 200]))
    cut = chance.randrange(chance.choice([len(file) - start, 4]))
    return file[:start] + chance.choice([b"", file[start + cut :]])


def flip_bytes(file, chance):
    damaged = bytearray(file)
    for _ in range(chance.randint(1, 8)):
        damaged[chance.randrange(len(file))] ^= chance.randrange(1, 256)
    return damaged


def change_zip_fields(file, chance):
    records = [found.start() for found in re.finditer(rb"PK[\1\3\5\6][\2\4\6\7]", file)]
    damaged = bytearray(file)
    for _ in range(chance.randint(1, 3)):
        place, width = chance.choice(records) + chance.randrange(4, 90, 2), chance.choice([2, 4, 8])
        number = chance.choice([*NUMBERS, len(file), chance.choice(records)]) % 256**width
        damaged[place : place + width] = number.to_bytes(width, "little")
    return damaged[: len(file)]


def places_in(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places_in(value[key])


def change_manifest(file, chance):
    members = members_of(file)
    name = chance.choice([MANIFEST, *(name for name in members if name.endswith(".json"))])
    root = [json.loads(members[name])]
    parent, key = chance.choice(list(places_in(root)))
    old = parent[key]
    alike = NUMBERS if type(old) is int or old is None else SHAPES if key == "shape" else OTHERS
    if isinstance(old, list):
        alike = [*alike, old * 2, old[1:], old[::-1]]
    parent[key] = chance.choice(chance.choice([alike, alike, NUMBERS + OTHERS]))
    return rebuilt(file, {name: json.dumps(root[0]).encode()})


def change_members(file, chance):
    members = members_of(file)
    name, other = chance.choices(list(members), k=2)
    data = chance.choice([None, b"", members[other], members[name][1:], members[name] * 2])
    return rebuilt(file, {name: data}, chance.choice([None, None, [other]]))


def at_random(file):
    chance = random.Random(0)
    for damage in (truncate, flip_bytes, change_zip_fields, change_members, change_manifest):
        for _ in range(800 if damage is change_manifest else 200):
            yield damage.__name__, damage(file, chance)


def claiming(file, name, size):
    """The table says that a member has another size."""
    damaged = bytearray(file)
    struct.pack_into("<I", damaged, file.rindex(name.encode()) - 46 + 24, size)
    return damaged


def with_table(file, entries, count):
    start = file.index(b"PK\1\2")
    table = file[start : file.rindex(b"PK\5\6")] + entries
    count += len(members_of(file))
    end64 = struct.pack("<4s20xQQQQ20x", b"PK\6\6", count, count, len(table), start)
    return file[:start] + table + end64 + file[-22:]


def on_purpose(file):
    members, weights = members_of(file), "weights.bin"
    library = next(name for name in members if name.endswith("model.so"))
    bomb = rebuilt(file, {library: bytes(MAX_CODE_BYTES + 1)}, [library])
    yield "a bomb", bomb
    yield "a bomb that claims to be small", claiming(bomb, library, 100)
    yield "a bomb that claims to be allowed", claiming(bomb, library, MAX_CODE_BYTES - (1 << 20))
    yield "a bomb of weights", rebuilt(file, {weights: bytes(1 << 20)}, [weights])

    heavy = rebuilt(file, {weights: bytes(1 << 20)})
    entry = heavy[heavy.rindex(b"PK\1\2") : heavy.rindex(b"PK\5\6")]
    yield "a huge table", with_table(file, entry * 1_000_000, 1_000_000)
    yield "a table that claims to be huge", with_table(file, b"", 2**63)
    names = (entry.replace(weights.encode(), b"%011d" % n) for n in range(MAX_MEMBERS - 100))
    yield "members that overlap", with_table(heavy, b"".join(names), MAX_MEMBERS - 100)

    room = MAX_JSON_BYTES - sum(map(len, members.values()))
    name = next((name for name in members if name.endswith("plan.json")), MANIFEST)
    for item in (b"[[[[]]]],", b'{"":{}},', b'"ab",'):
        text = b"[" + item * (room // len(item)) + b"0]"
        yield f"a manifest of {item.decode()}", rebuilt(file, {name: text})
    text = members[MANIFEST].replace(b'"shape":[', b'"shape":[' + b"9," * 500_000, 1)
    yield "a shape without end", rebuilt(file, {MANIFEST: text})


def outcome(path):
    try:
        read_artifact(path)
    except TensmithError as error:
        assert "\n" not in str(error)
        return str(error).replace(repr(str(path)), "it")
    for options in ([], ["--json"]):
        with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO())):
            assert cli.main(["inspect", str(path), *options]) == 0
    return "accepted"


def main(kind, original, megabytes, seconds):
    path, outcomes = Path(original).with_name("damaged.tsm"), {}
    assert outcome(original) == "accepted"
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (int(megabytes) << 20),) * 2)
    for label, file in globals()[kind](Path(original).read_bytes()):
        path.unlink(missing_ok=True)
        path.write_bytes(file)
        signal.setitimer(signal.ITIMER_PROF, int(seconds))  # of CPU time, after which it is killed
        outcomes.setdefault(label, Counter())[outcome(path)] += 1
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
