"""Rewrites of the ONNX graph before it is translated, into nodes that only this engine runs."""
