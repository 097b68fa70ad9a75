"""ONNX to a compiled MIGraphX program, through the cache."""

from __future__ import annotations

import copy
import functools
import json
import logging
import os
import subprocess
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
from onnx import helper, numpy_helper

from ...devices.base import Shape
from ...devices.gpu import GpuDevice
from ...errors import ModelError, SettingsError
from ...util.cache import cache_path, cached_file
from ...util.process import describe_exit, start_python
from ..network import Network
from .library import library

log = logging.getLogger(__name__)

# Compiling times its choices of kernel, which another beside it would upset.
_compiling = threading.Lock()
_POLL_SECONDS = 0.1


def with_flat_outputs(network: Network) -> Network:
    """MIGraphX may leave an output as a transposed view, but not one that has a single axis."""
    model = copy.deepcopy(network.model)
    graph = model.graph
    graph.initializer.append(numpy_helper.from_array(np.array([-1], np.int64), "flat shape"))
    for index, output in enumerate(graph.output):
        name = f"flat output {index}"
        graph.node.append(helper.make_node("Reshape", [output.name, "flat shape"], [name]))
        output.name = name
        output.type.tensor_type.ClearField("shape")
    return Network(model, network.name)


def cached_program(
    network: Network, shape: Shape, device: GpuDevice, closing: threading.Event
) -> Path:
    """The program for exactly this graph and input shape, compiled if the cache lacks it."""
    migraphx = library()
    version = migraphx.__version__
    key = (
        network.digest,
        shape,
        # Some builds do not know their version.
        (version, Path(migraphx.__file__).stat().st_mtime_ns if version == "dev" else None),
        sorted(item for item in os.environ.items() if item[0].startswith("MIGRAPHX_")),
        device.architecture,
    )
    name = f"{network.name}.mxr"
    if (path := cache_path("migraphx", name, key)).exists():
        return path
    while not _compiling.acquire(timeout=_POLL_SECONDS):
        _require_wanted(closing)
    try:
        # This looks again: the lock's last holder may have made this very program.
        build = functools.partial(_compile, network, shape, device.index, closing)
        return cached_file("migraphx", name, key, build)
    finally:
        _compiling.release()


def _require_wanted(closing: threading.Event) -> None:
    if closing.is_set():
        raise SettingsError("the pipeline was closed while MIGraphX was compiling")


def _compile(network: Network, shape: Shape, gpu_index: int, closing: threading.Event) -> bytes:
    """In another process, since the binding would hold the GIL throughout, and can crash."""
    log.info(
        "Compiling %s with MIGraphX for an input of %s. This is done once, and can take minutes.",
        network.name,
        list(shape),
    )
    binding = Path(library().__file__)
    library_folder = binding.parents[1 if binding.stem == "__init__" else 0]
    with tempfile.TemporaryDirectory(prefix="videoinfer-") as folder:
        source, target = Path(folder, "network.onnx"), Path(folder, "program.mxr")
        source.write_bytes(network.model.SerializeToString())
        arguments = library_folder, source, json.dumps({network.input.name: shape}), target
        with start_python(
            [Path(__file__).with_name("compiler.py"), *arguments],
            env={"HIP_VISIBLE_DEVICES": _visible_name(gpu_index)},
            output=subprocess.PIPE,
        ) as process:
            printed, errors = (
                text.decode(errors="replace") for text in _wait_for(process, closing)
            )
        log.debug("MIGraphX: %s%s", printed, errors)
        if process.returncode == 0:
            return target.read_bytes()
    cause = errors.strip().rpartition("\n")[2] or "it gave no reason"
    if process.returncode < 0:
        cause = f"its compiler crashed ({describe_exit(process.returncode)}): {cause}"
    raise ModelError(
        f"MIGraphX cannot compile it: {cause.rstrip('.')}. Try precision fp32, or the torch engine."
    )


def _wait_for(process: subprocess.Popen[bytes], closing: threading.Event) -> tuple[bytes, bytes]:
    try:
        while True:
            _require_wanted(closing)
            with suppress(subprocess.TimeoutExpired):
                return process.communicate(timeout=_POLL_SECONDS)
    finally:
        process.kill()


def _visible_name(index: int) -> str:
    """The binding cannot choose a GPU, so the compiler is shown only ours."""
    listed = os.environ.get("HIP_VISIBLE_DEVICES") or os.environ.get("CUDA_VISIBLE_DEVICES")
    names = listed.split(",") if listed else []
    return names[index].strip() if index < len(names) else str(index)
