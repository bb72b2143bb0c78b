"""What leaves a bank as a file: a task, as ONNX or a copy for sharing, and tables of answers."""
