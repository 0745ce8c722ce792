""".onnx models, which run on ONNX Runtime."""
