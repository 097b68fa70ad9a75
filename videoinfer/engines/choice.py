"""The string by which a user chooses an engine.

It is outside `engines`, since importing that loads ONNX Runtime and settings must be quick to read.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from ..errors import SettingsError

ENGINES = ("onnxruntime", "tensorrt", "torch", "migraphx")
OPENVINO_MODES = ("AUTO", "HETERO", "MULTI")
# Values may hold commas, as in device_type=AUTO:GPU,CPU or in JSON. Whatever looks meant for an
# option starts one, so that a mistake in it is not taken for the end of the value before.
_BEFORE_KEY = re.compile(r"""(?i),\s*(?=[^,="'{}\[\]]+=|allow.cpu.nodes|device.type)""")


@dataclass(frozen=True)
class EngineChoice:
    """`ENGINE`, or `onnxruntime:PROVIDER[,KEY=VALUE]...`.

    Attributes:
        provider: Without "ExecutionProvider", in the user's case. Empty for ONNX Runtime's own.
        options: The provider's.
        allow_cpu_nodes: Whether the provider may leave part of a graph to the CPU.
    """

    engine: str
    provider: str = ""
    options: dict[str, str] = field(default_factory=dict)
    allow_cpu_nodes: bool = False

    @classmethod
    def parse(cls, text: str) -> EngineChoice:
        engine, colon, rest = str(text).partition(":")
        engine = engine.lower()
        if engine not in ("auto", *ENGINES) or (colon and engine != "onnxruntime"):
            raise SettingsError(
                f"engine {text!r} is not one of auto, {', '.join(ENGINES)}, onnxruntime:PROVIDER"
            )
        if not colon:
            return cls(engine)
        name, *pairs = _BEFORE_KEY.split(rest)
        provider = re.sub("(?i)ExecutionProvider$", "", name)
        if not re.fullmatch(r"\w+", provider):
            raise SettingsError(
                f"{name!r} is no provider's name. Write onnxruntime:PROVIDER,KEY=VALUE, "
                "as in onnxruntime:OpenVINO,device_type=NPU"
            )
        options: dict[str, str] = {}
        for key, equals, value in (pair.partition("=") for pair in pairs):
            if not equals:
                raise SettingsError(
                    f"the option {key!r} of {provider} has no value. Write KEY=VALUE, "
                    "as in device_type=NPU or allow_cpu_nodes=true"
                )
            if not re.fullmatch(r"[A-Za-z_][\w.]*", key):
                raise SettingsError(
                    f"{key!r} is no option of {provider}: names are written with underscores "
                    "as in device_type"
                )
            if key in options or not value:
                raise SettingsError(f"the option {key} of {provider} needs exactly one value")
            options[key] = value
        if provider.lower() == "openvino" and "device_type" in options:
            options["device_type"] = _openvino_devices(options["device_type"])
        allowed = options.pop("allow_cpu_nodes", "false").lower()
        if allowed not in ("true", "false"):
            raise SettingsError(f"allow_cpu_nodes is true or false, not {allowed!r}")
        if provider.lower() != "cpu":
            return cls(engine, provider, options, allowed == "true")
        if options:
            raise SettingsError(f"the CPU provider has no option {next(iter(options))}")
        return cls(engine)


def _openvino_devices(text: str) -> str:
    """OpenVINO starts with a name that it does not know, and then declines every node."""
    name, device = text.upper().replace(" ", ""), r"[CGN]PU(\.\d+)?"
    if not re.fullmatch(rf"{device}|({'|'.join(OPENVINO_MODES)})(:{device}(,{device})*)?", name):
        raise SettingsError(
            f"OpenVINO's device_type is CPU, GPU or NPU, perhaps numbered as in GPU.1, or AUTO, "
            f"HETERO or MULTI, perhaps with a list as in AUTO:GPU,CPU. It cannot be {text!r}"
        )
    return name
