"""The path from which callers import ONNX Runtime's exceptions."""
