"""The `com.microsoft` operators, which ONNX Runtime's optimisers and quantisers write.

They have no schemas here, so each rule has the defaults of its attributes.
"""

from tensmith.frontends.onnx.operators.microsoft import attention, fused, quantised  # noqa: F401
