"""Reports a missing optional dependency, with the extra that installs it."""

import importlib.util

from tensmith.errors import TensmithError


def require(package: str, extra: str, purpose: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise TensmithError(
            f"{purpose} needs {package}, which is not installed. "
            f'Add the {extra} extra to Tensmith\'s wheel, URL or checkout: pip install ".[{extra}]"'
        )
