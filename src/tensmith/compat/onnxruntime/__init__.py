"""ONNX Runtime's interface: `from tensmith.compat import onnxruntime`."""

from tensmith.compat.onnxruntime.description import ModelMetadata, NodeArg
from tensmith.compat.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from tensmith.compat.onnxruntime.session import PROVIDER, InferenceSession

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]
__version__ = "1.32.0"  # of the interface. Clients compare it with ONNX Runtime's releases.


def get_available_providers() -> list[str]:
    return [PROVIDER]


def get_device() -> str:
    return "CPU"


def set_default_logger_severity(level: int) -> None:
    """Nothing is logged."""


def disable_telemetry_events() -> None:
    """There are none."""


get_all_providers = get_available_providers
set_default_logger_verbosity = set_default_logger_severity
