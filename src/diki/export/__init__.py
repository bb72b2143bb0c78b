"""Export a task as one ONNX file, which answers without torch."""
