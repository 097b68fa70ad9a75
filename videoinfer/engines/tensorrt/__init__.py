"""The TensorRT engine, for TensorRT 10, 11 and RTX."""
