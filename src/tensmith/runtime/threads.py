"""How many threads a model runs on."""

import os
import re
from collections.abc import Iterator
from numbers import Integral
from pathlib import Path, PurePosixPath

from tensmith.errors import TensmithError

MAX_THREADS = 512  # as in pool.c


def resolve_threads(requested: int | None, compiled_for: int | None = None) -> int:
    """The first that is set: `requested`, TENSMITH_THREADS, `compiled_for`, the default."""
    if requested is not None:
        return _checked("threads", requested)
    if text := os.environ.get("TENSMITH_THREADS", "").strip():
        return _checked("TENSMITH_THREADS", int(text) if re.fullmatch("[0-9]{1,9}", text) else text)
    if compiled_for is not None:
        return _checked("threads", compiled_for)
    return default_threads()


def default_threads() -> int:
    """The CPUs that this process may run on, or fewer if a container's quota pays for fewer."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min(cpus or 1, MAX_THREADS, *cpu_quotas(Path("/proc/self"))))


def cpu_quotas(process: Path) -> Iterator[int]:
    """The limit of each control group above a process, given its folder in /proc.

    Each is rounded down to whole CPUs, because a group that overspends is stopped outright.
    """
    for group in _control_groups(process):
        quota = _read(group / "cpu.max").split() or [
            _read(group / name).strip() for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        ]
        # No limit is "max" in version 2, and -1 in version 1.
        if len(quota) == 2 and all(word.isdecimal() and int(word) for word in quota):
            yield int(quota[0]) // int(quota[1])


def _control_groups(process: Path) -> Iterator[Path]:
    memberships = {}
    for controllers, path in re.findall(r"(?m)^\d+:(.*?):(.*)$", _read(process / "cgroup")):
        if not controllers or "cpu" in controllers.split(","):
            memberships["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    mounts = r"(?m)^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$"
    for root, folder, kind, options in re.findall(mounts, _read(process / "mountinfo")):
        if kind not in memberships or (kind == "cgroup" and "cpu" not in options.split(",")):
            continue
        # A container often mounts only its own part of the hierarchy.
        member, root = memberships[kind], _unescape(root)
        below = member.relative_to(root) if member.is_relative_to(root) else PurePosixPath()
        for level in (below, *below.parents):
            yield Path(_unescape(folder), level)


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _checked(name: str, value: object) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool):
        count = int(value)
        if 1 <= count <= MAX_THREADS:
            return count
    raise TensmithError(f"{name} must be a whole number from 1 to {MAX_THREADS}, but is {value!r}")
