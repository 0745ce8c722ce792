"""Run .onnx models on ONNX Runtime."""
