"""Reads the manifest of format 1 or 2 as one of the present format.

Such a file has one entry, whose signature, plan and threads are all under `model`. Its code has
version 1 of the ABI, and reads one block of weights.
"""

from typing import Any

from tensmith.core.trees import FORWARD
from tensmith.runtime.container import Malformed

VERSIONS = (1, 2)


def upgrade(old: Any, weight_bytes: int) -> tuple[dict[str, object], object]:
    """The new manifest, and the plan of each variant that has none of its own."""
    try:
        model, names = old["model"], [spec["name"] for spec in old["model"]["state"]]
        if len(set(names)) < len(names):  # State went by position, so nothing forbade that.
            names = [f"{name}.{number}" for number, name in enumerate(names)]
        state = [spec | {"name": name} for spec, name in zip(model["state"], names, strict=True)]
        variants = [
            code | {"folder": f"code/{number}", "weights": [0], "abi": 1}
            for number, code in enumerate(old["code"])
        ]
        entry = {"name": FORWARD, "signature": model | {"state": state}, "variants": variants}
        block = {"names": [], "dtype": "uint8", "shape": [weight_bytes], "offset": 0}
        new = {"entries": [entry], "weights": [block], "state": names, "threads": model["threads"]}
        return new | {"format": old["format"]}, model
    except (LookupError, TypeError, ValueError):
        raise Malformed("its manifest has an invalid model") from None
