"""The PyTorch engine: ONNX graphs as torch calls, replayed as CUDA graphs on a GPU."""
