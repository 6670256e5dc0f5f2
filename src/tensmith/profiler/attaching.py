"""Puts a listener for eager operators into each thread, if and when PyTorch is imported."""

import contextlib
import importlib.util
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any

from tensmith.profiler.recording import EagerCall

if TYPE_CHECKING:
    from tensmith.profiler.eager import Listener


class Attachments:
    """Installs PyTorch's per-thread listeners. Only a thread can add or remove its own.

    So a thread gets one as it starts or meets a scope, and keeps it, idle, until it ends.
    """

    def __init__(self, is_wanted: Callable[[], bool], record: Callable[[EagerCall], None]) -> None:
        self._is_wanted, self._record, self._own = is_wanted, record, threading.local()
        self._has_torch = False
        self._finder = AfterImport("torch", self._found_torch)
        self._earlier_hook: Any = None

    def begin(self) -> None:
        self._earlier_hook = threading.getprofile()
        threading.setprofile(self._in_new_thread)
        if sys.modules.get("torch"):
            self._found_torch()
        else:
            sys.meta_path.insert(0, self._finder)

    def end(self) -> None:
        if threading.getprofile() == self._in_new_thread:
            threading.setprofile(self._earlier_hook)
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self._finder)
        self.detach()

    def attach(self) -> None:
        if self._has_torch and not vars(self._own) and self._is_wanted():
            from tensmith.profiler.eager import Listener

            self._own.attachment = _Attachment(Listener(self._is_wanted, self._record))

    def detach(self) -> None:
        if attachment := vars(self._own).pop("attachment", None):
            attachment.listener.remove()

    def _found_torch(self) -> None:
        self._has_torch = True
        self.attach()

    def _in_new_thread(self, frame: FrameType, event: str, argument: object) -> None:
        sys.setprofile(self._earlier_hook)
        self.attach()


class _Attachment:
    """Removes a listener as its thread ends, which is sooner and safer than PyTorch would."""

    def __init__(self, listener: "Listener") -> None:
        self.listener = listener
        listener.insert()

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self.listener.remove()


class AfterImport:
    """An entry for `sys.meta_path` that has a function called once a module has been run."""

    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self._name, self._then, self._is_looking = name, then, False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name or self._is_looking:
            return None
        self._is_looking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_looking = False
        if spec and spec.loader:
            loader: Any = spec.loader
            run = loader.exec_module

            def run_and_tell(module: ModuleType) -> None:
                del loader.exec_module
                run(module)
                self._then()

            loader.exec_module = run_and_tell
        return spec
