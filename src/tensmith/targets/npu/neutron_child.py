"""Runs NXP's compiler: `neutron_child.py TARGET INPUT OUTPUT VERSION PREFETCH`.

It writes the compiled model to OUTPUT and the SDK's version to VERSION, or may end its process.
PREFETCH is True or False.
"""

import importlib.metadata
import sys
from pathlib import Path
from typing import Any

# A module and its function. Older releases have the second.
_ENTRY_POINTS = {"neutron_compiler": "compileModel", "neutron_converter": "convertModel"}


def main(target: str, source: str, destination: str, version_file: str, prefetch: str) -> None:
    sdk = __import__("eiq_neutron_sdk", fromlist=[*_ENTRY_POINTS, "neutron_library_utils"])
    version = _version_of(sdk)
    name = next((name for name in _ENTRY_POINTS if hasattr(sdk, name)), None)
    if name is None:
        sys.exit(f"the SDK (version {version}) has neither {' nor '.join(_ENTRY_POINTS)}")
    if not sdk.neutron_library_utils.isNeutronTarget(target):
        sys.exit(f"the SDK (version {version}) does not know {target}")
    compiler = getattr(sdk, name)
    context = compiler.CompilationContext()
    context.targetOpts = compiler.getNeutronTarget(target)
    # ExecuTorch's own back end sets these two. Without the first, a small region stays as it is.
    context.compilationOpts.minNumOpsPerGraph = 1
    context.compilationOpts.excludeGraphPasses = "HoistSliceAboveTranspose,MergeTranspose"
    if prefetch == "True":
        if not hasattr(context.compilationOpts, "fetchConstantsToSRAM"):
            sys.exit(f"the SDK (version {version}) has no fetchConstantsToSRAM")
        context.compilationOpts.fetchConstantsToSRAM = True
    compiled = getattr(compiler, _ENTRY_POINTS[name])(list(Path(source).read_bytes()), context)
    Path(version_file).write_text(version, "utf-8")
    Path(destination).write_bytes(bytes(compiled))


def _version_of(sdk: Any) -> str:
    try:
        return importlib.metadata.version("eiq_neutron_sdk")
    except importlib.metadata.PackageNotFoundError:  # It is on the path, but was not installed.
        return str(getattr(sdk, "__version__", "unknown"))


if __name__ == "__main__":
    main(*sys.argv[1:])
