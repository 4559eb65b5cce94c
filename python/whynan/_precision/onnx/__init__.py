"""ONNX models: read, run node by node on ONNX Runtime, and written again."""
