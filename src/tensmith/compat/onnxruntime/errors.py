"""ONNX Runtime's exceptions."""

from tensmith.errors import TensmithError


class Fail(TensmithError):
    """The model cannot be read or compiled."""


class NoSuchFile(Fail):
    pass


class InvalidArgument(TensmithError):
    """The model cannot run on these inputs."""
