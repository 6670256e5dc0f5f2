"""This may be imported under two names, so the classes are defined elsewhere."""

from tensmith.compat.onnxruntime.errors import Fail, InvalidArgument, NoSuchFile

InvalidGraph = InvalidProtobuf = NotImplemented = RuntimeException = Fail

__all__ = ["Fail", "InvalidArgument", "NoSuchFile"]
