"""The kinds of model, each with postprocessing kernels for a GPU and their CPU reference."""
