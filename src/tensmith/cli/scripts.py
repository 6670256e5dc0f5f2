"""Runs a script or pytest in this process, as Python itself would have run it."""

import builtins
import importlib
import os
import sys
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from tensmith.core.extras import require
from tensmith.core.lfs import refuse_lfs_pointer
from tensmith.errors import TensmithError


def check_script(name: str) -> None:
    if _is_pytest(name):
        require("pytest", "dev", "profiling tests")
    elif not Path(name).is_file():
        raise TensmithError(f"there is no script {name!r}")
    else:
        refuse_lfs_pointer(Path(name))


def run_script(words: Sequence[str]) -> str | int | None:
    """Runs the script, and returns its exit status for `sys.exit`."""
    sys.argv = list(words)
    try:
        if _is_pytest(words[0]):
            return int(importlib.import_module("pytest").main(sys.argv[1:]))
        path = os.path.abspath(words[0])  # noqa: PTH100, as Python does not follow links here
        main = ModuleType("__main__")
        vars(main).update(
            __file__=path,
            __loader__=SourceFileLoader("__main__", path),
            __builtins__=builtins,
            __cached__=None,
        )
        sys.modules["__main__"], sys.path[0] = main, str(Path(path).resolve().parent)
        exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))
    except SystemExit as request:
        return request.code
    except BaseException as error:
        frames = error.__traceback__ and error.__traceback__.tb_next  # without this one
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        if isinstance(error, KeyboardInterrupt):
            raise
        return 1
    return 0


def _is_pytest(name: str) -> bool:
    return Path(name).name in ("pytest", "py.test")
