"""A pipeline's models, each loaded once, and the inference pool of each device that they use."""

import logging
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from ..config import RunConfig
from ..devices import full_name, open_device
from ..devices.base import Device, Stream, cpu_count
from ..devices.gpu import GpuDevice, GpuStream
from ..engines import engine_candidates
from ..errors import SettingsError
from ..graph.batch import Request
from ..graph.plan import ModelInputs
from ..models import settings
from ..models.exporters import config_paths
from ..models.hub import model_stem
from ..models.loaded import LoadedModel, errors_naming
from ..models.loading import ModelLoader
from ..models.settings import ModelSpec, sidecar_paths
from ..stats import ModelStats, by_distinct_name
from ..util.progress import PROGRESS
from ..util.stamps import are_unchanged, stamps
from ..util.threads import executor
from .inference import InferencePool
from .model_names import ModelNames
from .pool_sizes import PoolSizes

log = logging.getLogger(__name__)

_LOADING_THREADS, _PROGRESS_SECONDS = 8, 0.25
# Several, so that a program which is in the cache need not wait for one that is not.
_COMPILING_THREADS = 4


class ModelStore:
    """Loads models, each of which lives only while a graph or a frame holds it. Thread-safe."""

    def __init__(self, device: Device, config: RunConfig, sizes: PoolSizes) -> None:
        engine_candidates(config.engine, device)
        self.device = device
        self.names = ModelNames()
        self._config, self._sizes = config, sizes
        self._loading = threading.Lock()
        self._closed = False
        self._models = weakref.WeakValueDictionary[tuple[ModelSpec, object], LoadedModel]()
        self._loaders: dict[InferencePool, ModelLoader] = {}
        self._warm = weakref.WeakSet[LoadedModel]()
        self._listing = threading.Lock()
        self._stats: dict[tuple[ModelSpec, str], ModelStats] = {}
        self._stats_of = weakref.WeakKeyDictionary[LoadedModel, ModelStats]()
        self._preparer = executor("preparer", 1)
        self._compilers = executor("compiler", _COMPILING_THREADS)
        self._asking = threading.Lock()
        self._compiling: dict[tuple[LoadedModel, tuple[int, int]], Future[None]] = {}
        self._closing = threading.Event()
        self.pools = {device.name: InferencePool(device, sizes, self._stats_of)}

    @contextmanager
    def _kept_open(self) -> Iterator[None]:
        """`close` waits meanwhile, so that the streams stay."""
        with self._loading:
            if self._closed:
                raise SettingsError("the pipeline is closed")
            yield

    def load(
        self,
        specs: Iterable[ModelSpec],
        running: Collection[ModelSpec] = (),
        meanwhile: Callable[[], object] = lambda: None,
    ) -> dict[ModelSpec, LoadedModel]:
        """The models for these descriptions, each ready on every stream of its device.

        Their names differ from one another's, and from those of the `running` ones. `meanwhile`
        is other slow work, which is done while models wait for their device, if any is loaded.
        """
        with self._kept_open():
            specs = dict.fromkeys(specs)
            names = self.names.choose(specs, running) if specs and not self._config.legacy else {}
            keys = {spec: (spec, (names.get(spec), _file_stamps(spec))) for spec in specs}
            models = {spec: self._models.get(key) for spec, key in keys.items()}
            missing = [
                spec
                for spec, model in models.items()
                if model is None or not are_unchanged(model.description.data_files)
            ]
            loaded = self._load(missing, names, meanwhile) if missing else {}
            for spec in missing:
                model = loaded[spec]
                models[spec] = self._models[keys[spec]] = model
                with self._listing:
                    key = spec, f"{model.name} {model.description.fingerprint}"
                    self._stats_of[model] = self._stats.setdefault(key, _new_stats(model))
            return {spec: model for spec, model in models.items() if model}

    def ready(self, wanted: ModelInputs, *, eagerly: bool) -> list[Future[None]]:
        """Make models ready for these input sizes in the background. Empty if they are.

        That is always done for an engine that compiles each size, which can take minutes. With
        `eagerly` it is also done on a GPU, where a new size would hold up a batch for seconds.
        """
        futures = []
        for model, size in wanted:
            streams = self.pools[model.device.name].streams
            if all(model.is_prepared(stream, size) for stream in streams):
                continue
            if model.engine.compiles_each_shape:
                futures.append(self._compile(model, size, streams))
            elif eagerly and isinstance(model.device, GpuDevice):
                futures.append(self._preparer.submit(_prepare, model, size, streams))
        return futures

    @property
    def submitters(self) -> dict[str, Callable[[Request], None]]:
        """By device, the call that queues a request."""
        return {name: pool.batcher.add for name, pool in self.pools.items()}

    def _compile(
        self, model: LoadedModel, size: tuple[int, int], streams: list[Stream]
    ) -> Future[None]:
        """Sources of one shape share a future, so that they take one thread between them."""
        key = model, size
        with self._asking:
            if not (future := self._compiling.get(key)):
                future = self._compilers.submit(_prepare, model, size, streams)
                self._compiling[key] = future
                future.add_done_callback(lambda _: self._compiling.pop(key))
        return future

    def warm_up(self, models: Iterable[LoadedModel]) -> None:
        """Prepare every batch size on a GPU, and run a first batch, while no live frame waits."""
        with self._kept_open():
            for model in models:
                stream, *others = self.pools[model.device.name].streams
                if isinstance(stream, GpuStream) and model not in self._warm:
                    _prepare(model, model.description.sizes.default, [stream, *others])
                    with stream.lock, model.device.activate(), errors_naming(model.file):
                        model.run_blank(stream)
                    self._warm.add(model)

    def _pool_for(self, spec: ModelSpec) -> InferencePool:
        name = spec.settings.device
        # With no number it means the pipeline's own GPU, which differs between workers.
        if not name or self.device.name.startswith(f"{name}:"):
            name = self.device.name
        name = full_name(name)
        if name not in self.pools:
            with errors_naming(spec.file):
                self.device.copies.allow("pixels", f"it runs on {name}, away from the frames")
                device = open_device(name, self.device.copies)
            pool = InferencePool(device, PoolSizes.for_device(device), self._stats_of)
            self.pools = {**self.pools, name: pool}
        return self.pools[name]

    def _load(
        self,
        specs: Collection[ModelSpec],
        names: Mapping[ModelSpec, str],
        meanwhile: Callable[[], object],
    ) -> dict[ModelSpec, LoadedModel]:
        """Files side by side: reading, hashing and trial runs leave the GIL free."""
        by_file = defaultdict[tuple[str, ModelLoader], list[ModelSpec]](list)
        for spec in specs:
            by_file[spec.file, self._loader(self._pool_for(spec))].append(spec)
        models: dict[ModelSpec, LoadedModel] = {}
        # Not before there is an engine, or it would hold up that import, and a mistake's message.
        once, others = threading.Lock(), list[Future[object]]()

        def on_engine() -> None:
            if once.acquire(blocking=False):
                others.append(beside.submit(meanwhile))

        def load_file(loader: ModelLoader, own: list[ModelSpec]) -> None:
            named = [settings.model(s, name=names[s]) if s in names else s for s in own]
            for spec, model in zip(own, loader.load(named, on_engine), strict=True):
                if spec in names:
                    # A job's fingerprint covers only what the user has said.
                    stem, info = model_stem(spec.file), model.description
                    given = msgspec.structs.replace(info.given, name=stem)
                    model.description = replace(info, given=given)
                # A capture that is left for later pauses every source, too often with several.
                if len(by_file) > 1 and isinstance(loader.device, GpuDevice):
                    _prepare(model, model.description.sizes.default, loader.streams)
                models[spec] = model

        def finish(futures: Iterable[Future[Any]]) -> None:
            for future in futures:
                while not future.done():
                    if len(models) < len(specs):
                        log.log(PROGRESS, "Loading models: %d of %d", len(models), len(specs))
                    else:
                        log.log(PROGRESS, "Preparing the rest of the graph")
                    wait([future], _PROGRESS_SECONDS)
                future.result()

        threads = min(_LOADING_THREADS, cpu_count())
        with executor("loader", 1) as beside, executor("loader", threads) as loaders:
            try:
                finish([loaders.submit(load_file, key[1], own) for key, own in by_file.items()])
                finish(others)
            except KeyboardInterrupt:
                # A compilation would take minutes more. The store stays usable.
                was_closing = self._closing.is_set()
                self._closing.set()
                loaders.shutdown(cancel_futures=True)
                if not was_closing:
                    self._closing.clear()
                raise
            finally:
                loaders.shutdown(cancel_futures=True)
        return models

    def _loader(self, pool: InferencePool) -> ModelLoader:
        if pool not in self._loaders:
            at_home = pool.device is self.device
            threads = (self._sizes if at_home else PoolSizes.for_device(pool.device)).engine_threads
            engine = self._config.engine if at_home else "auto"
            self._loaders[pool] = ModelLoader(
                pool.device, pool.streams, engine, threads, self._closing, self._config.legacy
            )
        return self._loaders[pool]

    def put_first(self, models: Collection[LoadedModel]) -> None:
        """In statistics these get their plain names, and those that they replaced a number."""
        with self._listing:
            current = {id(self._stats_of[model]) for model in models}
            self._stats = dict(sorted(self._stats.items(), key=lambda kv: id(kv[1]) not in current))

    def stats(self, only: Collection[LoadedModel] | None = None) -> dict[str, ModelStats]:
        """Of all the models that there have been, or of some."""
        with self._listing:
            wanted = None if only is None else {id(self._stats_of[model]) for model in only}
            chosen = [own for own in self._stats.values() if wanted is None or id(own) in wanted]
        rounded = msgspec.structs.replace
        return by_distinct_name(rounded(s, batch_seconds=round(s.batch_seconds, 3)) for s in chosen)

    def close(self, *, discard: bool) -> None:
        if discard:
            # First, since a load may be compiling too.
            self._closing.set()
        with self._loading:
            self._closed = True
        self._compilers.shutdown(cancel_futures=True)
        self._preparer.shutdown(cancel_futures=True)
        for pool in self.pools.values():
            pool.close(discard=discard)


def _prepare(model: LoadedModel, size: tuple[int, int], streams: Sequence[Stream]) -> None:
    with errors_naming(model.file):
        model.compile(size)
    for stream in streams:
        with stream.lock, model.device.activate(), errors_naming(model.file):
            model.prepare(stream, size)


def _file_stamps(spec: ModelSpec) -> object:
    """Changes when the model's file, its settings file or its exporter's config is replaced."""
    path = Path(spec.file)
    return stamps(
        [path, *sidecar_paths(path), *(config_paths(path) if os.path.isfile(path) else ())]
    )


def _new_stats(model: LoadedModel) -> ModelStats:
    return ModelStats(
        name=model.name,
        file=model.file,
        task=model.settings.task,
        head=model.settings.head,
        labels=model.task.names if model.task.finds_objects else (),
        fingerprint=model.description.fingerprint,
        device=model.device.name,
        engine=model.engine.name,
        precision=model.engine.precision,
        batch_size=model.batch_size,
    )
