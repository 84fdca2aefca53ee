"""Model files, and the formats of pykan, SciPy and ONNX."""
