"""ONNX Runtime on a provider other than its own CPU one: OpenVINO, Vitis AI, CUDA and so on."""

import functools
import logging
import os
import pkgutil
import threading
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any

import onnx
import onnxruntime

from ..devices.base import Device, Shape
from ..devices.gpu import GpuDevice
from ..errors import DeviceError, ModelError, SettingsError
from ..util.options import unknown
from . import OPENVINO_MODES, EngineChoice
from .base import Engine, EngineOptions, OncePerShape
from .network import Network
from .onnxruntime import SessionEngine, onnxruntime_errors, session_options

log = logging.getLogger(__name__)

_PLATFORMS = {"CUDA": "cuda", "Tensorrt": "cuda", "MIGraphX": "hip"}
_SUFFIX = "ExecutionProvider"
# These builds are ONNX Runtime itself under another name, so only one can be installed.
_REPLACE = "pip uninstall -y onnxruntime && pip install"
_NVIDIA = f'Run: {_REPLACE} "onnxruntime-gpu[cuda,cudnn]"'
_OPENVINO_BUILD = f"On another x86 CPU: {_REPLACE} onnxruntime-openvino"
_INSTALL = {
    "OpenVINO": (
        "On Intel hardware, run: pip install onnxruntime-ep-openvino (the [openvino] extra). "
        + _OPENVINO_BUILD
    ),
    "VitisAI": (
        "It is not on PyPI. Install AMD's Ryzen AI Software (ryzenai.docs.amd.com), then install "
        "videoinfer in its Python environment, keeping that environment's onnxruntime."
    ),
    "CUDA": _NVIDIA,
    "Tensorrt": _NVIDIA,
    "MIGraphX": f"With ROCm installed, run: {_REPLACE} onnxruntime-migraphx",
}
_COMMON_PROVIDERS = ("OpenVINO", "VitisAI", "CUDA")
# Most providers refuse an option that they do not know. These two ignore it.
_OPENVINO_PLUGIN_OPTIONS = ("device_type", "load_config")
_VITIS_FILES = ("config_file", "xclbin")
_VITIS_OPTIONS = (
    *_VITIS_FILES,
    *"cache_dir cache_key cacheDir cacheKey encryptionKey log_level opt_level target".split(),
)
_HOW_TO_ALLOW = "To accept that, add ,allow_cpu_nodes=true to the engine."
_PACKAGE_PREFIXES = ("onnxruntime_ep_", "onnxruntime_qnn")
_registering = threading.Lock()
_registered: set[str] = set()


class ProviderEngine(SessionEngine):
    """Runs a network on a provider, with one session for each fixed shape of input.

    NPUs take no other shapes. Elsewhere they let ONNX Runtime fold away a graph's arithmetic on
    shapes, which it would otherwise keep on the CPU.
    """

    name = "onnxruntime"
    # Every batch is padded to the full size, so it gets large ones only on request.
    max_default_batch = 1
    compiles_each_shape = True

    def __init__(
        self, choice: EngineChoice, network: Network, options: EngineOptions, device: Device
    ) -> None:
        super().__init__(network, options, device)
        [rows] = self.batch_sizes = self.batch_sizes[-1:]
        # Providers choose their own, and do not tell.
        self.precision = None
        provider = find_provider(choice)
        self._gpu: GpuDevice | None = None
        if isinstance(device, GpuDevice) and _PLATFORMS.get(provider.name) == device.platform:
            self._gpu = device
            provider.options.setdefault("device_id", str(device.index))

        # It goes into summaries, so it has only the options that say where the work runs.
        self.name = f"onnxruntime:{provider.name}"
        if "device_type" in choice.options:
            self.name += f",device_type={choice.options['device_type']}"
        if choice.allow_cpu_nodes:
            self.name += ",allow_cpu_nodes=true"

        def open_session(shape: Shape) -> Any:
            if shape != options.default:
                log.info(
                    "Compiling %s with %s for an input of %s. Results may pause meanwhile.",
                    network.name,
                    provider.name,
                    [rows, *shape],
                )
            given = dict(provider.options)
            if None in (network.input.batch, network.input.height, network.input.width):
                # Vitis AI would find the program for another shape under the same key.
                for key in given.keys() & {"cache_key", "cacheKey"}:
                    given[key] += "-" + "x".join(map(str, (rows, *shape)))
            return provider_session(
                network.with_input_shape((rows, *shape)),
                replace(provider, options=given),
                options.cpu_threads,
                allow_cpu_nodes=choice.allow_cpu_nodes,
            )

        self._session_for = OncePerShape(open_session).get

    @classmethod
    def choices(cls) -> list[str]:
        """The common ones too, since one that is absent fails with the way to install it."""
        providers = dict.fromkeys([*_COMMON_PROVIDERS, *_present_providers()])
        return [f"onnxruntime:{name}" for name in providers]

    @classmethod
    def variants(cls, text: str) -> list[str]:
        kinds = ("GPU", "NPU") if text == "onnxruntime:OpenVINO" else ()
        return [f"{text},device_type={kind}" for kind in kinds]

    @classmethod
    def check_choice(cls, text: str) -> None:
        find_provider(EngineChoice.parse(text))

    @classmethod
    def create(cls, text: str, network: Network, options: EngineOptions, device: Device) -> Engine:
        return cls(EngineChoice.parse(text), network, options, device)

    def compile(self, shape: Shape) -> None:
        # A provider on our own GPU uses it meanwhile, which would abort a CUDA graph's capture.
        with self._gpu.activate() if self._gpu else nullcontext():
            self._session_for(shape)


@dataclass(frozen=True)
class Provider:
    """A provider that is present, by ONNX Runtime's name less its suffix.

    Only a plugin, which is a package beside ONNX Runtime, has `devices`.
    """

    name: str
    options: dict[str, str]
    devices: list[Any] = field(default_factory=list)


@functools.cache
def _built_in() -> list[str]:
    """Asked once, before any plugin is registered, since the list then has those too."""
    return [name.removesuffix(_SUFFIX) for name in onnxruntime.get_available_providers()]


def _present_providers() -> list[str]:
    """Azure's is in every build, and only calls remote endpoints."""
    names = dict.fromkeys([*_built_in(), *installed_plugins()])
    return [name for name in names if name not in ("CPU", "Azure")]


def find_provider(choice: EngineChoice) -> Provider:
    present, options = _present_providers(), dict(choice.options)
    every = [name.removesuffix(_SUFFIX) for name in onnxruntime.get_all_providers()]
    known = {name.lower(): name for name in (*_INSTALL, *every, *present) if name != "Azure"}
    if (name := known.get(choice.provider.lower())) is None:
        raise SettingsError(unknown("provider", choice.provider, known.values()))
    install = _INSTALL.get(name, "Install a build of ONNX Runtime, or a plugin, that has it.")
    if name not in present:
        raise DeviceError(f"ONNX Runtime has no {name} provider here. {install}")
    if name == "VitisAI":
        _check_vitis_options(options)
    if name in _built_in():
        if name == "OpenVINO" and "device_type" in options:
            options["device_type"] = _among_openvino_devices(options["device_type"])
        return Provider(name, options)

    if name == "OpenVINO":
        for key in options.keys() - _OPENVINO_PLUGIN_OPTIONS:
            raise SettingsError(
                f"OpenVINO's plugin: {unknown('option', key, _OPENVINO_PLUGIN_OPTIONS)} "
                "(precision, threads and caching go in load_config)"
            )
        # As in the built-in provider. OpenVINO's own default is bf16 on CPUs that have it.
        if options.setdefault("device_type", "CPU").upper() == "CPU":
            options.setdefault("load_config", '{"CPU": {"INFERENCE_PRECISION_HINT": "f32"}}')
    devices = _plugin_devices(name, options.pop("device_type", None))
    if not devices:
        advice = "Check that the device's driver is installed."
        if name == "OpenVINO":
            advice = f"It is for Intel hardware with its driver. {_OPENVINO_BUILD}"
        raise DeviceError(f"the {name} plugin finds no hardware that it supports. {advice}")
    return Provider(name, options, devices)


def _among_openvino_devices(device_type: str) -> str:
    """Asks the built-in provider, if it can tell: a session only prints that a device is absent."""
    ask = getattr(onnxruntime.capi._pybind_state, "get_available_openvino_device_ids", list)
    if not (present := list(ask())):
        return device_type
    if device_type in OPENVINO_MODES:
        # As for the plugin, a mode alone stands for all devices. The first is the preferred one.
        return f"{device_type}:{','.join(sorted(present, key=lambda name: name == 'CPU'))}"
    # GPU and GPU.0 are one device, which is listed under either name.
    names = {*present, *(name.partition(".")[0] for name in present)}
    if "GPU" in names:
        names.add("GPU.0")
    if not names.issuperset(device_type.rpartition(":")[2].split(",")):
        raise _absent_device("OpenVINO", device_type, present)
    return device_type


def _check_vitis_options(options: dict[str, str]) -> None:
    for key, value in options.items():
        if key in _VITIS_FILES and not os.path.isfile(value):
            raise SettingsError(f"VitisAI's {key} is {value}, but there is no such file")
        if key not in _VITIS_OPTIONS:
            # No error, since each release of Ryzen AI brings new ones.
            log.warning("VitisAI may ignore an %s", unknown("option", key, _VITIS_OPTIONS))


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
            providers = [(provider.name + _SUFFIX, provider.options)]
            if provider.name in ("CUDA", "Tensorrt"):
                # It does not find CUDA and cuDNN from PyPI by itself.
                onnxruntime.preload_dlls()
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, providers=providers, enable_fallback=False
        )
    # Older versions ignore the argument.
    session.disable_fallback()
    if not any(name.startswith(provider.name + _SUFFIX) for name in session.get_providers()):
        raise DeviceError(
            f"the {provider.name} provider did not start; ONNX Runtime has printed the cause. "
            "Check the provider's options, and that its device, driver and libraries are installed."
        )
    return session


def _check_placement(session: Any, name: str, allow_cpu_nodes: bool) -> None:
    parts = session.get_provider_graph_assignment_info()
    nodes = [(part.ep_name, node.op_type) for part in parts for node in part.get_nodes()]
    left = Counter(operator for place, operator in nodes if place == "CPU" + _SUFFIX)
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


@functools.cache
def installed_plugins() -> dict[str, Any]:
    """The package of each provider, by the functions that ONNX Runtime asks such packages for."""
    plugins: dict[str, Any] = {}
    for module in pkgutil.iter_modules():
        if module.name.startswith(_PACKAGE_PREFIXES):
            try:
                package = import_module(module.name)
                plugins |= {name.removesuffix(_SUFFIX): package for name in package.get_ep_names()}
            except (ImportError, OSError, AttributeError) as error:
                log.debug("%s is no usable provider: %s", module.name, error)
    return plugins


def _plugin_devices(name: str, device_type: str | None) -> list[Any]:
    """What to give `add_provider_for_devices`. Empty if the plugin finds no hardware at all."""
    _register(name)
    offered = [d for d in onnxruntime.get_ep_devices() if d.ep_name.startswith(name + _SUFFIX)]
    plain = [device for device in offered if device.ep_name == name + _SUFFIX]
    if not plain or device_type is None:
        return plain[:1]

    # OpenVINO offers each device once more for each of its modes, as in AUTO:GPU,CPU.
    mode, _, kinds = device_type.upper().rpartition(":")
    if not mode and (in_mode := [d for d in offered if d.ep_name.endswith(f".{kinds}")]):
        return in_mode
    pool = [d for d in offered if d.ep_name.endswith(f".{mode}")] if mode else plain
    chosen = [next((d for d in pool if kind in _kinds(d)), None) for kind in kinds.split(",")]
    if any(device is None for device in chosen) or (len(chosen) > 1 and not mode):
        raise _absent_device(name, device_type, [_kinds(device)[0] for device in plain])
    return chosen


def _absent_device(name: str, device_type: str, present: list[str]) -> DeviceError:
    return DeviceError(
        f"{name} has no device {device_type} here, only {', '.join(present)}. "
        "Check device_type, and that the device's driver is installed."
    )


def _kinds(device: Any) -> list[str]:
    """The names that it answers to, such as GPU.1 and GPU."""
    kind = device.device.type.name
    return [device.ep_metadata.get("ov_device", kind), kind]


def _register(name: str) -> None:
    package = installed_plugins()[name]
    with _registering:
        # The application may have registered it.
        if package.__name__ in _registered or any(
            device.ep_name == name + _SUFFIX for device in onnxruntime.get_ep_devices()
        ):
            return
        try:
            # Some plugins take their provider's name from the one that they are registered under.
            path = package.get_library_path()
            onnxruntime.register_execution_provider_library(name + _SUFFIX, path)
        except Exception as error:  # ONNX Runtime's exceptions have no common base.
            raise DeviceError(
                f"ONNX Runtime {onnxruntime.__version__} cannot load {package.__name__} ({error}). "
                f"Run: pip install --upgrade onnxruntime {package.__name__}"
            ) from error
        _registered.add(package.__name__)
