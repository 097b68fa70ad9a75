"""From a `ModelSpec` to a model that is ready on a device."""

from __future__ import annotations

import hashlib
import logging
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import msgspec
import numpy as np

from .. import engines
from ..devices.base import Array, CpuDevice, CpuStream, Device, Shape, Stream
from ..devices.gpu import GpuDevice
from ..engines.base import BuiltFile, Engine, EngineOptions, run_from_host
from ..engines.network import InputSpec, Network
from ..engines.onnxruntime import OnnxRuntimeEngine
from ..errors import DeviceError, ModelError, SettingsError, VideoInferError
from ..util.memo import memoized
from ..util.options import not_default
from .engine_check import EngineCheck
from .hub import model_path
from .loaded import InputSizes, LoadedModel, ModelInfo, errors_naming
from .preprocess import PreprocessKernel
from .probe import ProbeOutputs
from .settings import ModelSpec, Settings, is_ultralytics, metadata_settings, sidecar_settings
from .tasks.base import Task, task_class
from .tasks.host import CustomTask, RawTask

log = logging.getLogger(__name__)

NamedOutputs = tuple[list[str], list[Array]]
# The settings that say what a model is used for.
_PURPOSE = {"task", "head", "resize"}
# Those that only some tasks, heads and ways of resizing read.
_OPTIONAL = (
    "head names anchors normalized_boxes keypoint_shape activation crop_fraction fill confidence "
    "labels nms_iou max_objects top_k multi_label masks"
).split()
# Values that ask for nothing, and so are never refused.
_NEUTRAL = Settings(
    normalized_boxes=False, activation="none", crop_fraction=1, multi_label=False, masks=False
)


def load_model(
    spec: ModelSpec, device: Device, streams: Sequence[Stream], engine_choice: str, threads: int
) -> LoadedModel:
    """One model that shares nothing with others."""
    [model] = ModelLoader(device, streams, engine_choice, threads).load([spec])
    return model


class SharedEngines:
    """The engines of one device, each of which lives only while a model holds it. Thread-safe."""

    def __init__(self) -> None:
        self._engines = weakref.WeakValueDictionary[Hashable, Engine]()
        self._making = weakref.WeakValueDictionary[Hashable, threading.Lock]()
        self._lock = threading.Lock()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._engines

    def get(self, key: Hashable, make: Callable[[], Engine]) -> Engine:
        """`key` must cover the network, and all else that `make` depends on."""
        with self._lock:
            making = self._making.setdefault(key, threading.Lock())
        with making:
            if (engine := self._engines.get(key)) is None:
                engine = self._engines[key] = make()
            return engine


@dataclass(frozen=True, eq=False)
class ModelLoader:
    """Makes models ready on each stream of a device. Threads may use it at once.

    A stream is taken only briefly, so that other models can run. Models with one network share an
    engine, unless they differ in its options: engine, size, batch size, precision or compilation.

    Attributes:
        closing: Setting it ends the models' compilations, now or later, where they can be ended.
    """

    device: Device
    streams: Sequence[Stream]
    engine_choice: str
    threads: int
    closing: threading.Event = field(default_factory=threading.Event)
    legacy: bool = False
    shared: SharedEngines = field(default_factory=SharedEngines)

    def load(
        self, specs: Sequence[ModelSpec], on_engine: Callable[[], None] = lambda: None
    ) -> Iterator[LoadedModel]:
        """Models of one file, which is read once.

        `on_engine` is called when an engine has been made that has yet to be prepared and checked.
        """
        with errors_naming(specs[0].file):
            path = model_path(specs[0].file)
            files = [
                ModelFile(spec, path, spec.settings.engine or self.engine_choice, self.legacy)
                for spec in specs
            ]
            builder = engines.engine_for_built_file(path)
            models = self._built(builder, files) if builder else self._from_onnx(files, on_engine)
            for model in models:
                if isinstance(model.task, RawTask):
                    self.device.copies.allow("tensors", "its outputs are read on the host")
                yield model

    def _from_onnx(
        self, files: Sequence[ModelFile], on_engine: Callable[[], None]
    ) -> Iterator[LoadedModel]:
        reading = OnnxReading(files[0].path, self.shared)
        for file in files:
            model = OnnxModel(file, self.threads, reading)
            yield model.load(self.device, self.streams, self.closing, on_engine)

    def _built(self, builder: type[Engine], files: Sequence[ModelFile]) -> Iterator[LoadedModel]:
        device, stream, path, name = self.device, self.streams[0], files[0].path, builder.name
        for file in files:
            if (chosen := engines.EngineChoice.parse(file.engine_choice).engine) not in (
                "auto",
                name,
            ):
                raise SettingsError(
                    f"a file built by {name} cannot run on {chosen}; give the ONNX file"
                )
        engines.engine_candidates(name, device)
        models = []
        with _memory_guard(device, path.stat().st_size), stream.lock, device.activate():
            built = builder.load_built(path, device)
            for file in files:
                settings = file.settings(built.metadata)
                rows = settings.batch_size or builder.max_default_batch
                engine = self.shared.get((built.digest, rows), partial(built.engine_for, rows))
                info = file.describe(built, settings, partial(_grey_outputs, engine, stream))
                models.append(LoadedModel(file.spec.file, info, engine, device))
        return iter(models)


@dataclass(frozen=True)
class ModelFile:
    """A model's file on this machine, from which its settings and its task are worked out.

    With `legacy`, for a job that version 0.1.0 began, a doubtful reading is only logged.
    """

    spec: ModelSpec
    path: Path
    engine_choice: str
    legacy: bool = False

    def settings(self, metadata: Mapping[str, str]) -> Settings:
        spec, beside = self.spec, sidecar_settings(self.path)
        settings = spec.settings.over(beside).over(metadata_settings(metadata))
        # A provider's options name libraries to load and folders to write: only a user gives them.
        is_the_users = spec.settings.engine or (beside.engine and not spec.file.startswith("hf:"))
        if not is_the_users and engines.EngineChoice.parse(settings.engine or "auto").options:
            if engines.EngineChoice.parse(self.engine_choice).engine == "auto":
                raise SettingsError(
                    "a provider's options cannot come from a model's metadata or from the hub; "
                    "choose the engine in --engine, the script or vi.model"
                )
            settings = msgspec.structs.replace(settings, engine=None)
        task = "raw" if spec.custom_head else "detect"
        return settings.over(Settings(name=self.path.stem, task=task))

    def describe(
        self, file: Network | BuiltFile, settings: Settings, run: Callable[[Shape], NamedOutputs]
    ) -> ModelInfo:
        """`run` gives the outputs for a grey input: their shapes do not tell all heads apart."""
        spec, sizes = self.spec, InputSizes.of(file.input, settings)
        shape = sizes.tensor_shape(sizes.default)
        names, outputs = run(shape)
        probe = ProbeOutputs(outputs, sizes.default, settings, names, file.metadata)
        head, beside = spec.custom_head, sidecar_settings(self.path)
        task = CustomTask(probe, head) if head else task_class(settings)(probe)
        try:
            _check_outputs(probe, task)
            _check_settings_used(task, [spec.settings, beside])
            _check_normalization(task, file.metadata)
        except (ModelError, SettingsError) as error:
            if not self.legacy:
                raise
            advice = "The job goes on as it began. To redo it, correct that and pass --overwrite."
            log.warning("%s: %s %s", spec.file, error, advice)

        final, preprocess = task.settings, PreprocessKernel(task.settings, focus=sizes.focus)
        geometry = sizes, final.resize, final.crop_fraction or 1.0
        recipe = repr((file.digest, geometry, preprocess.recipe)).encode()
        row_bytes = 4 * math.prod(shape) + sum(array.nbytes for array in outputs)
        fingerprint = hashlib.sha256(recipe).hexdigest()[:16]
        given = spec.settings.over(beside).over(Settings(name=self.path.stem))
        return ModelInfo(sizes, preprocess, task, row_bytes, fingerprint, file.digest, given)


def _grey_outputs(engine: Engine, stream: Stream, shape: Shape) -> NamedOutputs:
    grey = np.full((engine.batch_sizes[0], *shape), 0.45, np.float32)
    outputs = [output[0] for output in run_from_host(engine, grey, stream, only_row=0)]
    return [output.name for output in engine.output_specs(shape)], outputs


def _packed(outputs: NamedOutputs) -> bytes:
    names, arrays = outputs
    return msgspec.msgpack.encode([names, [(a.dtype.str, a.shape, a.tobytes()) for a in arrays]])


def _unpacked(content: bytes) -> NamedOutputs:
    layout = tuple[list[str], list[tuple[str, list[int], memoryview]]]
    names, arrays = msgspec.msgpack.decode(content, type=layout)
    return names, [np.frombuffer(data, kind).reshape(shape).copy() for kind, shape, data in arrays]


class OnnxReading:
    """One reading of an ONNX file, with what its models have in common while they load.

    Attributes:
        failures: Why an engine could not be made, so that no other model waits for it again.
    """

    def __init__(self, path: Path, shared: SharedEngines | None = None) -> None:
        self.network = Network.load(path)
        self.shared = shared or SharedEngines()
        self.failures: dict[Hashable, VideoInferError] = {}
        self._references: dict[EngineOptions, Engine] = {}
        self._grey: dict[Shape, bytes] = {}

    def reference(self, options: EngineOptions) -> Engine:
        """ONNX Runtime on the CPU."""
        make = partial(OnnxRuntimeEngine, self.network, options, CpuDevice())
        engine = self.shared.get((self.network.digest, "reference", options), make)
        return self._references.setdefault(options, engine)

    def grey_outputs(self, options: EngineOptions, shape: Shape) -> NamedOutputs:
        def make() -> bytes:
            return _packed(_grey_outputs(self.reference(options), CpuStream(), shape))

        if shape not in self._grey:
            self._grey[shape] = memoized(("grey", self.network.digest, shape), make)
        return _unpacked(self._grey[shape])


class OnnxModel:
    """An ONNX file that has been read and described on the CPU alone, and can go to a device."""

    def __init__(self, file: ModelFile, threads: int, reading: OnnxReading | None = None) -> None:
        self._file, self._threads = file, threads
        self._reading = reading = reading or OnnxReading(file.path)
        self.network = network = reading.network
        settings = file.settings(network.metadata)
        # Batches gain nothing on a CPU, where they only push the activations out of the cache.
        self._on_cpu = _engine_options(network.input, settings, 1, threads)
        self.info = file.describe(network, settings, partial(reading.grey_outputs, self._on_cpu))

    @property
    def reference(self) -> Engine:
        return self._reading.reference(self._on_cpu)

    def options(self, engine: str, *, on_gpu: bool) -> EngineOptions:
        limit = engines.engine_class(engine).max_default_batch if on_gpu else 1
        batch_size = min(self.info.gpu_batch_size, limit)
        return _engine_options(self.network.input, self.info.settings, batch_size, self._threads)

    def load(
        self,
        device: Device,
        streams: Sequence[Stream],
        closing: threading.Event,
        on_engine: Callable[[], None] = lambda: None,
    ) -> LoadedModel:
        """On the first of the candidate engines that can run it."""
        spec, info = self._file.spec, self.info
        own, chosen = info.settings.engine, self._file.engine_choice
        if own and not spec.settings.engine:
            choice = engines.EngineChoice.parse(chosen.lower())
            if choice.engine != "auto" and choice != engines.EngineChoice.parse(own.lower()):
                log.warning(
                    "%s: its settings file or metadata overrides the chosen engine with %s. "
                    "To prevent that, set engine in the script or vi.model.",
                    spec.file,
                    own,
                )
        candidates = engines.engine_candidates(own or chosen, device)
        if candidates == [OnnxRuntimeEngine.name]:
            return LoadedModel(spec.file, info, self.reference, device)
        wants_check = info.settings.check_engine is not False
        check = EngineCheck(lambda: self.reference, info) if wants_check else None

        def model_on(name: str) -> LoadedModel:
            options = self.options(name, on_gpu=isinstance(device, GpuDevice))
            options = replace(options, closing=closing)
            key, reading = (self.network.digest, name, options), self._reading
            if key in reading.failures:
                raise reading.failures[key]

            def create() -> Engine:
                try:
                    with device.activate():
                        return engines.create_engine(name, self.network, options, device)
                except VideoInferError as error:
                    reading.failures[key] = type(error)(str(error))
                    raise

            shrinkage = 2 if options.precision == "fp16" else 1
            weight_bytes = 0 if key in reading.shared else self.network.nbytes // shrinkage
            tensor_bytes = len(streams) * options.batch_size * info.row_bytes
            with _memory_guard(device, weight_bytes, tensor_bytes, streams):
                engine = reading.shared.get(key, create)
                on_engine()
                model = LoadedModel(spec.file, info, engine, device)
                model.compile(info.sizes.default)
                for stream in streams:
                    with stream.lock, device.activate():
                        # The largest batch shows whether it fits. Others wait, unless compiled.
                        model.prepare(stream, info.sizes.default, every_batch_size=options.compile)
                if check:
                    with streams[0].lock, device.activate():
                        found = check.run(engine, streams[0])
            if check:
                check.require_agreement(engine, found)
            return model

        for name, following in pairwise(candidates):
            try:
                return model_on(name)
            except VideoInferError as error:
                if closing.is_set():
                    raise
                log.warning("%s: using %s in place of %s. %s", spec.file, following, name, error)
        return model_on(candidates[-1])


@contextmanager
def _memory_guard(
    device: Device, weight_bytes: int, tensor_bytes: int = 0, streams: Sequence[Stream] = ()
) -> Iterator[None]:
    """Refuse a model that cannot fit: beforehand where that is plain, or when memory runs out."""
    if not isinstance(device, GpuDevice):
        yield
        return
    free, total = device.memory()

    def too_large() -> DeviceError:
        tensors = f", {tensor_bytes / 1e6:,.0f} MB for its batches" if tensor_bytes else ""
        return DeviceError(
            f"it does not fit on {device.name}, which has {free / 1e6:,.0f} of "
            f"{total / 1e6:,.0f} MB free. It needs {weight_bytes / 1e6:,.0f} MB for its weights"
            f"{tensors} and more for its activations. "
            "Lower batch_size or size, or load fewer models."
        )

    # Scratch memory that other models have already taken is shared.
    if weight_bytes + max(0, tensor_bytes - sum(s.arena.nbytes for s in streams)) > free:
        raise too_large()
    try:
        yield
    except MemoryError as error:
        raise too_large() from error


def _engine_options(
    image: InputSpec, settings: Settings, batch_size: int, threads: int
) -> EngineOptions:
    sizes = InputSizes.of(image, settings)
    return EngineOptions(
        smallest=sizes.tensor_shape(sizes.smallest),
        default=sizes.tensor_shape(sizes.default),
        largest=sizes.tensor_shape(sizes.largest),
        batch_size=settings.batch_size or batch_size,
        precision=settings.precision or "fp16",
        compile=bool(settings.compile),
        cpu_threads=threads,
    )


def _check_outputs(probe: ProbeOutputs, task: Task) -> None:
    if problem := task.misreading(probe):
        reading = f"task {task.settings.task!r}"
        if "head" in task.uses:
            reading += f" and head {task.settings.head!r}"
        raise ModelError(f"it cannot be read with {reading}: {probe.described}, and {problem}")


def _check_normalization(task: Task, metadata: Mapping[str, str]) -> None:
    """A detector's head tells how it was trained. Nothing in these tasks' outputs does."""
    settings = task.settings
    # Every model of Ultralytics' takes pixels from 0 to 1.
    stated = settings.mean or settings.std or settings.scale or is_ultralytics(metadata)
    if stated or not task.needs_normalization:
        return
    raise SettingsError(
        "nothing says how its input is normalised, and a guess would give wrong answers. Set mean "
        "and std as in its training, in the script, vi.model or a .json file of the same name "
        'beside it. For torchvision and most of timm that is "mean": [0.485, 0.456, 0.406], '
        '"std": [0.229, 0.224, 0.225]; for pixels from -1 to 1, 0.5 throughout; and for pixels '
        'from 0 to 1, "std": [1, 1, 1] alone.'
    )


def _check_settings_used(task: Task, layers: Sequence[Settings]) -> None:
    """Refuse a setting that would be ignored. `layers` are the user's own, strongest first."""
    final, resize = task.settings, task.settings.resize or ""
    used = task.uses + ("fill",) * resize.startswith("letterbox")
    used += ("crop_fraction",) * (resize == "center_crop")
    implied = task.implies.over(_NEUTRAL)
    ignored = {key: getattr(implied, key) for key in _OPTIONAL if key not in used}
    found: dict[str, None] = {}
    for position, layer in enumerate(layers):
        given = not_default(layer)
        # A settings file may describe another use of the model than the script makes of it.
        replaced = any(given[key] != getattr(final, key) for key in given.keys() & _PURPOSE)
        if position and (replaced or isinstance(task, CustomTask)):
            break
        found |= {key: None for key in given if key in ignored and given[key] != ignored[key]}
    if not found:
        return
    reader = f"task {final.task!r}"
    if "head" in task.uses:
        reader += f" with head {final.head!r}"
    elif isinstance(task, CustomTask):
        reader = "a head of your own"
    if found.keys() & {"crop_fraction", "fill"}:
        reader += f" and resize {final.resize!r}"
    raise SettingsError(
        f"{reader} has no use for {', '.join(found)}. Remove that, or correct task or head."
    )
