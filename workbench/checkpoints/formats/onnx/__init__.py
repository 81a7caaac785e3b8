"""ONNX models, as their weights. No operator ever runs."""
