"""Opens a session on a provider, with no silent fallback to the CPU."""

import logging
from collections import Counter
from typing import Any

import onnx
import onnxruntime

from ...errors import DeviceError, ModelError
from ..onnxruntime import onnxruntime_errors, session_options
from .discovery import SUFFIX, Provider

log = logging.getLogger(__name__)

_HOW_TO_ALLOW = "To accept that, add ,allow_cpu_nodes=true to the engine."


def provider_session(
    model: onnx.ModelProto, provider: Provider, threads: int, *, allow_cpu_nodes: bool
) -> Any:
    """A session that runs on the provider that was asked for, or an error.

    Left alone, ONNX Runtime goes to the CPU in four ways: it leaves out a provider that fails to
    start, gives the CPU each node that the provider declines, and in Python tries again on the CPU
    when making a session fails, and when a run fails. OpenVINO also takes its own CPU device for a
    graph that its NPU cannot compile.
    """
    # Strictly first where possible, since only that stops OpenVINO's own way to the CPU.
    if not allow_cpu_nodes or provider.name == "OpenVINO":
        try:
            return _open(model, provider, threads, strict=True)
        except ModelError as error:
            # It says this of a provider that did not start too, and never names the nodes.
            if "fallback to CPU EP" not in str(error):
                raise
    session = _open(model, provider, threads, strict=False)
    if hasattr(session, "get_provider_graph_assignment_info"):
        _check_placement(session, provider.name, allow_cpu_nodes)
    elif allow_cpu_nodes:
        log.warning(
            "ONNX Runtime before 1.24 does not tell how much %s leaves to the CPU. It may be all.",
            provider.name,
        )
    if not allow_cpu_nodes:
        raise ModelError(f"the {provider.name} provider leaves nodes to the CPU. {_HOW_TO_ALLOW}")
    return session


def _open(model: onnx.ModelProto, provider: Provider, threads: int, *, strict: bool) -> Any:
    options, providers = session_options(threads), None
    options.add_session_config_entry("session.disable_cpu_ep_fallback", str(int(strict)))
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    with onnxruntime_errors(f"the {provider.name} provider"):
        if provider.devices:
            options.add_provider_for_devices(provider.devices, provider.options)
        else:
            providers = [(provider.name + SUFFIX, provider.options)]
            if provider.name in ("CUDA", "Tensorrt"):
                # It does not find CUDA and cuDNN from PyPI by itself.
                onnxruntime.preload_dlls()
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, providers=providers, enable_fallback=False
        )
    # Older versions ignore the argument.
    session.disable_fallback()
    if not any(name.startswith(provider.name + SUFFIX) for name in session.get_providers()):
        raise DeviceError(
            f"the {provider.name} provider did not start; ONNX Runtime has printed the cause. "
            "Check the provider's options, and that its device, driver and libraries are installed."
        )
    return session


def _check_placement(session: Any, name: str, allow_cpu_nodes: bool) -> None:
    parts = session.get_provider_graph_assignment_info()
    nodes = [(part.ep_name, node.op_type) for part in parts for node in part.get_nodes()]
    left = Counter(operator for place, operator in nodes if place == "CPU" + SUFFIX)
    if not left:
        return
    if left.total() == len(nodes):
        raise ModelError(
            f"the {name} provider takes none of its nodes, so all of it would run on the CPU. "
            "An NPU may need the model quantised. To use the CPU, choose the engine onnxruntime."
        )
    operators = ", ".join(operator for operator, _ in left.most_common(8))
    fact = (
        f"the {name} provider leaves {left.total()} of {len(nodes)} nodes to the CPU ({operators})"
    )
    if not allow_cpu_nodes:
        raise ModelError(f"{fact}. {_HOW_TO_ALLOW}")
    log.warning("As allowed, %s.", fact)
