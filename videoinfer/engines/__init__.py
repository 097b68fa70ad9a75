"""The registry of engines, which run networks, and the choice among them.

Importing this loads no engine, nor NumPy, so that `--help` and a model's settings stay quick.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from ..errors import DeviceError, SettingsError

if TYPE_CHECKING:
    from ..devices.base import Device
    from .base import Engine, EngineOptions
    from .network import Network

# The name that users write, and the `Engine` subclass, which is imported on first use.
ENGINES = {
    "onnxruntime": "videoinfer.engines.onnxruntime:OnnxRuntimeEngine",
    "tensorrt": "videoinfer.engines.tensorrt:TensorRtEngine",
    "torch": "videoinfer.engines.torch:TorchEngine",
    "migraphx": "videoinfer.engines.migraphx:MigraphxEngine",
    "onnxruntime:PROVIDER": "videoinfer.engines.providers:ProviderEngine",
}
_DEVICES = {
    "cpu": "the CPU (--device cpu)",
    "cuda": "an NVIDIA GPU (--device cuda)",
    "hip": "an AMD GPU (--device hip)",
}
OPENVINO_MODES = ("AUTO", "HETERO", "MULTI")
# Values may hold commas, as in device_type=AUTO:GPU,CPU or in JSON. Whatever looks meant for an
# option starts one, so that a mistake in it is not taken for the end of the value before.
_BEFORE_KEY = re.compile(r"""(?i),\s*(?=[^,="'{}\[\]]+=|allow.cpu.nodes|device.type)""")


@dataclass(frozen=True)
class EngineChoice:
    """A parsed choice of engine: `ENGINE`, or `onnxruntime:PROVIDER[,KEY=VALUE]...`.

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
        if engine + ":PROVIDER" * bool(colon) not in ("auto", *ENGINES):
            raise SettingsError(f"engine {text!r} is not one of {engine_names()}")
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


def engine_names() -> str:
    """What `--engine` accepts, for help texts and messages."""
    return ", ".join(["auto", *ENGINES])


def engine_class(text: str) -> type[Engine]:
    """The class for a choice other than auto."""
    choice = EngineChoice.parse(text)
    found: type[Engine] = resolve_name(ENGINES[choice.engine + ":PROVIDER" * bool(choice.provider)])
    return found


def registered_engines() -> list[type[Engine]]:
    return [resolve_name(target) for target in ENGINES.values()]


def engine_for_built_file(path: Path) -> type[Engine] | None:
    """The engine that loads files with this suffix. None means that it is read as ONNX."""
    suffix = path.suffix.lower()
    return next((each for each in registered_engines() if suffix in each.built_suffixes), None)


def engine_candidates(text: str, device: Device) -> list[str]:
    """The installed engines to try for an ONNX file, best first. Raises if there are none."""
    choice, platform = EngineChoice.parse(text), device.platform
    if choice.engine == "auto":
        ranked = [each for each in registered_engines() if platform in each.auto_ranks]
        ranked.sort(key=lambda each: each.auto_ranks[platform])
        wanted = {each.name: each for each in ranked}
    else:
        wanted = {text if choice.provider else choice.engine: engine_class(text)}
    for name, engine in wanted.items():
        if platform not in engine.platforms:
            needs = " or ".join(_DEVICES[each] for each in engine.platforms)
            raise DeviceError(f"the {name} engine needs {needs}, but the device is {device.name}")
    hints = {name: engine.install_hint(platform) for name, engine in wanted.items()}
    names = [name for name, hint in hints.items() if hint is None]
    if not names:
        missing = f"neither {' nor '.join(wanted)} is" if len(wanted) > 1 else f"{text} is not"
        fixes = " ".join(dict.fromkeys(filter(None, hints.values())))
        raise DeviceError(f"{missing} installed for {device.name}. {fixes}")
    if wanted[names[0]].on_host:
        device.copies.allow("tensors", f"the {wanted[names[0]].name} engine runs on the host")
    wanted[names[0]].check_choice(names[0])
    return names


def preload(text: str, device: Device) -> None:
    """Import the library of the engine that will be tried first, which can take seconds."""
    engine_class(engine_candidates(text, device)[0]).preload()


def create_engine(text: str, network: Network, options: EngineOptions, device: Device) -> Engine:
    """Make one of the `engine_candidates`, inside `Device.activate`."""
    # Another thread may be half way through the import, which only this waits for.
    engine_class(text).preload()
    return engine_class(text).create(text, network, options, device)
