"""From a `ModelSpec` to a model that is ready on a device."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial

from .. import engines
from ..devices.base import Device, Stream
from ..devices.gpu import GpuDevice
from ..engines.base import BatchNotFirst, Engine, EngineOptions
from ..engines.network import InputSpec, Network, Precision
from ..engines.onnxruntime import OnnxRuntimeEngine
from ..errors import DeviceError, ModelError, SettingsError, VideoInferError
from .engine_check import EngineCheck
from .exporters import unused_config
from .hub import model_path
from .input_sizes import InputSizes
from .loaded import LoadedModel, errors_naming
from .model_file import ModelFile
from .outputs import with_batch_first
from .settings import ModelSpec, Settings
from .sharing import SharedEngines, SharedNetwork, run_on_grey
from .tasks.host import RawTask

log = logging.getLogger(__name__)


def load_model(
    spec: ModelSpec, device: Device, streams: Sequence[Stream], engine_choice: str, threads: int
) -> LoadedModel:
    """Load one model, which shares nothing with others."""
    [model] = ModelLoader(device, streams, engine_choice, threads).load([spec])
    return model


@dataclass(frozen=True, eq=False)
class ModelLoader:
    """Makes models ready on each stream of a device. Threads may use it at once.

    A stream is taken only briefly, so that other models can run. Models with one network share an
    engine, unless they differ in its options: engine, size, batch size, precision or compilation.

    Attributes:
        closing: Setting it ends the models' compilations, now or later, where they can be ended.
        legacy: See `ModelFile`.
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
        """Load models that all have one file, which is read once.

        `on_engine` is called when an engine has been made that has yet to be prepared and checked.
        """
        with errors_naming(specs[0].file):
            path = model_path(specs[0].file, self.closing)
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
        shared = SharedNetwork(files[0].path, self.shared)
        for file in files:
            model = OnnxModel(file, self.threads, shared)
            yield model.load(self.device, self.streams, self.closing, on_engine)

    def _built(self, builder: type[Engine], files: Sequence[ModelFile]) -> Iterator[LoadedModel]:
        device, stream, path, name = self.device, self.streams[0], files[0].path, builder.name
        for file in files:
            chosen = engines.EngineChoice.parse(file.engine_choice).engine
            if chosen not in ("auto", name):
                raise SettingsError(
                    f"a file built by {name} cannot run on {chosen}; give the ONNX file"
                )
        engines.engine_candidates(name, device)
        models = []
        with _memory_guard(device, path.stat().st_size), stream.lock, device.activate():
            built = builder.load_built(path, device)
            for file in files:
                settings = file.settings(built)
                rows = settings.batch_size or builder.max_default_batch
                engine = self.shared.get((built.digest, rows), partial(built.engine_for, rows))
                info = file.describe(built, settings, partial(run_on_grey, engine, stream))
                models.append(LoadedModel(file.spec.file, info, engine, device))
        return iter(models)


class OnnxModel:
    """An ONNX file that has been read and described on the CPU alone, and can go to a device."""

    def __init__(self, file: ModelFile, threads: int, shared: SharedNetwork | None = None) -> None:
        self._threads, shared = threads, shared or SharedNetwork(file.path)
        described = file.with_exported(shared.network)
        if described.is_described_in_full(shared.network):
            # The user's settings are tried alone. If that fails, the exporter's fill their gaps.
            with suppress(ModelError, SettingsError):
                self._describe(file, shared)
                described.warn_of_unapplied(self.info.settings)
                return
        try:
            self._describe(described, shared)
        except (ModelError, SettingsError) as error:
            if described.exported or not (reason := unused_config(shared.network, file.path)):
                raise
            advice = f"Its config.json is not used, since {reason}."
            raise type(error)(f"{str(error).removesuffix('.')}. {advice}") from error

    def _describe(self, file: ModelFile, shared: SharedNetwork) -> None:
        self._file, settings = file, file.settings(shared.network)
        network = file.network_to_run(shared.network, settings)
        try:
            self._probe(network, settings, shared)
        except BatchNotFirst:
            # Only a run shows this: exporters leave those dimensions free, or name them wrongly.
            if settings.task != "text":
                raise
            self._probe(with_batch_first(network), settings, shared)

    def _probe(self, network: Network, settings: Settings, shared: SharedNetwork) -> None:
        self._shared = shared = shared.of(network)
        file, network = self._file, shared.network
        self.network = network
        # Batches gain nothing on a CPU, where they only push the activations out of the cache.
        self._on_cpu = _engine_options(network.input, settings, 1, self._threads)
        self.info = file.describe(network, settings, partial(shared.grey_outputs, self._on_cpu))

    @property
    def reference(self) -> Engine:
        """ONNX Runtime on the CPU."""
        return self._shared.reference(self._on_cpu)

    def options(self, engine: str, *, on_gpu: bool) -> EngineOptions:
        limit = engines.engine_class(engine).max_default_batch if on_gpu else 1
        batch_size = min(self.info.gpu_batch_size, limit)
        return _engine_options(self.network.input, self.info.settings, batch_size, self._threads)

    def _warn_if_engine_is_overridden(self) -> None:
        spec, own = self._file.spec, self.info.settings.engine
        if not own or spec.settings.engine:
            return
        choice = engines.EngineChoice.parse(self._file.engine_choice.lower())
        if choice.engine != "auto" and choice != engines.EngineChoice.parse(own.lower()):
            log.warning(
                "%s: its settings file or metadata overrides the chosen engine with %s. "
                "To prevent that, set engine in the script or vi.model.",
                spec.file,
                own,
            )

    def load(
        self,
        device: Device,
        streams: Sequence[Stream],
        closing: threading.Event,
        on_engine: Callable[[], None] = lambda: None,
    ) -> LoadedModel:
        """Load it on the first candidate engine that can run it, or failing those on the CPU."""
        spec, info = self._file.spec, self.info
        self._warn_if_engine_is_overridden()
        engine_choice = info.settings.engine or self._file.engine_choice
        candidates = engines.engine_candidates(engine_choice, device)
        if candidates == [OnnxRuntimeEngine.name]:
            return LoadedModel(spec.file, info, self.reference, device)
        wants_check = info.settings.check_engine is not False
        check = EngineCheck(lambda: self.reference, info) if wants_check else None
        on_gpu = isinstance(device, GpuDevice)
        # Engines with their precisions. A failed check in fp16 appends a retry in fp32.
        attempts: list[tuple[str, Precision | None]] = [(name, None) for name in candidates]

        def model_on(name: str, precision: Precision | None) -> LoadedModel:
            options = self.options(name, on_gpu=on_gpu)
            options = replace(options, closing=closing, precision=precision or options.precision)
            key, shared = (self.network.digest, name, options), self._shared
            if key in shared.failures:
                raise shared.failures[key]

            def create() -> Engine:
                try:
                    with device.activate():
                        return engines.create_engine(name, self.network, options, device)
                except VideoInferError as error:
                    shared.failures[key] = type(error)(str(error))
                    raise

            shrinkage = 2 if options.precision == "fp16" else 1
            weight_bytes = 0 if key in shared.engines else self.network.nbytes // shrinkage
            tensor_bytes = len(streams) * options.batch_size * info.row_bytes
            with _memory_guard(device, weight_bytes, tensor_bytes, streams):
                engine = shared.engines.get(key, create)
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
                try:
                    check.require_agreement(engine, found)
                except ModelError:
                    # Some networks overflow in fp16, which no look at their graphs can tell.
                    is_halved = engine.precision == "fp16" and self.network.can_halve
                    if is_halved and not (precision or info.settings.precision):
                        attempts.append((name, "fp32"))
                    raise
            return model

        is_auto = engines.EngineChoice.parse(engine_choice).engine == "auto"
        may_leave_gpu = on_gpu and is_auto and not device.copies.require_zero_copy
        while attempts:
            name, precision = attempts.pop(0)
            try:
                return model_on(name, precision)
            except VideoInferError as error:
                is_refusal = isinstance(error, ModelError)
                if closing.is_set() or not (attempts or (may_leave_gpu and is_refusal)):
                    raise
                following = "ONNX Runtime on the CPU, which is slow,"
                if attempts:
                    following = " in ".join(filter(None, attempts[0]))
                log.warning("%s: using %s in place of %s. %s", spec.file, following, name, error)
        return LoadedModel(spec.file, info, self.reference, device)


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
