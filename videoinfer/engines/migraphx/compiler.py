"""The script for a `CompilerProcess` that compiles one network with MIGraphX."""

import sys
from importlib import import_module
from pathlib import Path


def main(folder: Path, library_folder: str, dimensions: dict[str, list[int]]) -> None:
    sys.path.insert(0, library_folder)
    migraphx = import_module("migraphx")
    program = migraphx.parse_onnx(str(folder / "network.onnx"), map_input_dims=dimensions)
    program.compile(migraphx.get_target("gpu"), offload_copy=False)
    migraphx.save(program, str(folder / "program.mxr"))
