"""The string by which a user chooses an engine."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from ..errors import SettingsError

ENGINES = ("onnxruntime", "tensorrt", "torch", "migraphx")
# Values may hold commas, as in device_type=AUTO:GPU,CPU.
_BEFORE_KEY = re.compile(r",\s*(?=[A-Za-z_][\w.]*=)")


@dataclass(frozen=True)
class Choice:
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
    def parse(cls, text: str) -> Choice:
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
        for key, _, value in (pair.partition("=") for pair in pairs):
            if key in options or not value:
                raise SettingsError(f"the option {key} of {provider} needs exactly one value")
            options[key] = value
        allowed = options.pop("allow_cpu_nodes", "false").lower()
        if allowed not in ("true", "false"):
            raise SettingsError(f"allow_cpu_nodes is true or false, not {allowed!r}")
        if provider.lower() != "cpu":
            return cls(engine, provider, options, allowed == "true")
        if options:
            raise SettingsError(f"the CPU provider has no option {next(iter(options))}")
        return cls(engine)
