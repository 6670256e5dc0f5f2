"""Runs NXP's converter: `neutron_child.py TARGET INPUT OUTPUT`. It may end its process."""

import sys
from pathlib import Path


def main(target: str, source: str, destination: str) -> None:
    sdk = __import__("eiq_neutron_sdk", fromlist=["neutron_converter", "neutron_library_utils"])
    if not sdk.neutron_library_utils.isNeutronTarget(target):
        sys.exit(f"this release of the SDK does not know {target}")
    context = sdk.neutron_converter.CompilationContext()
    context.targetOpts = sdk.neutron_converter.getNeutronTarget(target)
    # ExecuTorch's own back end sets these two. Without the first, a small region stays as it is.
    context.compilationOpts.minNumOpsPerGraph = 1
    context.compilationOpts.excludeGraphPasses = "HoistSliceAboveTranspose,MergeTranspose"
    converted = sdk.neutron_converter.convertModel(list(Path(source).read_bytes()), context)
    Path(destination).write_bytes(bytes(converted))


if __name__ == "__main__":
    main(*sys.argv[1:])
