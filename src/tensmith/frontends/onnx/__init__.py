"""The front end for ONNX files. It needs `onnx`, and not PyTorch."""
