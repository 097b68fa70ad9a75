"""The script for a `CompilerProcess` that builds one engine with TensorRT.

It reads `network.onnx` and perhaps `timings`. It leaves `plan` and perhaps `new timings`, or
`refusal` if another try would fail in the same way.
"""

import re
from importlib import import_module
from pathlib import Path
from typing import Any


def main(folder: Path, module: str, target: str | None, shapes: list[list[int]]) -> None:
    """`target` is TensorRT-RTX's name for the GPU. `shapes` are the smallest, best and largest."""
    trt, errors = import_module(module), list[str]()

    class Logger(trt.ILogger):  # type: ignore[misc,name-defined]
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.WARNING):
                print(message)
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                errors.append(_in_short(message))

    logger = Logger()
    trt.init_libnvinfer_plugins(logger, "")
    builder = trt.Builder(logger)
    # Strong typing, the only mode of TensorRT 11 and RTX, takes precisions from the file.
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser, source = trt.OnnxParser(network, logger), folder / "network.onnx"
    content = source.read_bytes()
    # If the job is killed, nobody removes the folder.
    source.unlink()
    if not parser.parse(content):
        causes = (_cause(parser.get_error(index)) for index in range(parser.num_errors))
        (folder / "refusal").write_bytes("; ".join(list(dict.fromkeys(causes))[:3]).encode())
        return

    config, image = builder.create_builder_config(), network.get_input(0)
    # Batches overlap on our own streams. Further ones would cost memory in every context.
    config.max_aux_streams = 0
    if -1 in tuple(image.shape):
        profile = builder.create_optimization_profile()
        profile.set_shape(image.name, *shapes)
        config.add_optimization_profile(profile)
    if target:
        plan = _build_for_rtx(trt, builder, network, config, target, errors)
    else:
        plan = _build_with_timings(builder, network, config, folder)
    cause = " ".join(list(filter(None, errors))[:3]) or "it gave no reason"
    if plan is not None:
        (folder / "plan").write_bytes(plan)
    elif target and "memory" not in cause.lower():
        # No GPU has had a part in it.
        (folder / "refusal").write_bytes(cause.encode())
    else:
        raise RuntimeError(cause)


def _in_short(message: str) -> str:
    """Without places in NVIDIA's source, nor RTX's remark that it has found no driver."""
    lines = (line for line in message.splitlines() if "cudaError 35" not in line)
    return re.sub(r" In \S+ at /\S+\d", "", " ".join(lines)).strip()


def _cause(error: Any) -> str:
    operator, text = error.node_operator(), _in_short(error.desc())
    # It takes whatever it does not know for a plugin.
    if "plugin" in text.lower() and "not found" in text.lower():
        return f"it lacks the operator {operator}"
    return f"{operator} {error.node_name()}: {text}" if operator else text


def _build_for_rtx(
    trt: Any, builder: Any, network: Any, config: Any, target: str, errors: list[str]
) -> Any:
    """Without a timing cache, which does nothing for RTX but make it need a GPU."""
    config.num_compute_capabilities = 1
    config.set_compute_capability(getattr(trt.ComputeCapability, target), 0)
    # A capture needs this flag, and a network with loops or data-dependent shapes fails with it.
    config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
    if (plan := builder.build_serialized_network(network, config)) is not None:
        return plan
    errors.clear()
    config.clear_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
    return builder.build_serialized_network(network, config)


def _build_with_timings(builder: Any, network: Any, config: Any, folder: Path) -> Any:
    # Timings from another driver or GPU are refused. The cache must outlive the build.
    for content in (folder / "timings").read_bytes(), b"":
        cache = config.create_timing_cache(content)
        if cache is not None and config.set_timing_cache(cache, ignore_mismatch=False):
            break
    plan = builder.build_serialized_network(network, config)
    if plan is not None and (timings := config.get_timing_cache()) is not None:
        (folder / "new timings").write_bytes(timings.serialize())
    return plan
