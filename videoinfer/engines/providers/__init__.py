"""ONNX Runtime on a provider other than its own CPU one: OpenVINO, Vitis AI, CUDA and so on."""
