"""A program that compiles one network for the first visible GPU. It imports nothing of ours."""

import ctypes
import json
import signal
import sys
from importlib import import_module

_PR_SET_PDEATHSIG = 1


def main(library_folder: str, source: str, dimensions: str, target: str) -> None:
    if sys.platform == "linux":
        # Otherwise it would go on for minutes after a job had been killed.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    sys.path.insert(0, library_folder)
    migraphx = import_module("migraphx")
    program = migraphx.parse_onnx(source, map_input_dims=json.loads(dimensions))
    program.compile(migraphx.get_target("gpu"), offload_copy=False)
    migraphx.save(program, target)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except Exception as error:
        # On one line, the last, which is what the user is shown.
        sys.exit(" ".join(str(error).split()) or type(error).__name__)
