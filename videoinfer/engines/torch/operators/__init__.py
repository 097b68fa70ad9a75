"""ONNX operators as torch calls. Importing this fills `registry.OPERATORS`."""

from . import arithmetic, dynamic, indexing, layers, reductions, resampling, sequences, shapes  # noqa: F401
