"""A pipeline's models, each loaded once, and the workers of each device that they run on."""

from __future__ import annotations

import os
import threading
import weakref
from collections import Counter
from collections.abc import Collection, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from ..devices import full_name, open_device
from ..devices.base import Device, Stream, cpu_count
from ..devices.gpu import GpuDevice, GpuStream
from ..engines import engine_candidates
from ..errors import SettingsError
from ..models import settings
from ..models.info import errors_naming
from ..models.loaded import LoadedModel
from ..models.loading import load_model
from ..models.settings import ModelSpec, sidecar_paths
from ..util.threads import executor
from .model_names import ModelNames
from .pool_sizes import PoolSizes
from .workers import InferencePool

# Several, so that a program which is in the cache need not wait for one that is not.
_COMPILING_THREADS = 4


@dataclass(eq=False)
class _Usage:
    """What the summary says of a model. It outlasts the model."""

    facts: dict[str, Any]
    batches: int = 0
    seconds: float = 0.0
    rows_by_size: Counter[tuple[int, int]] = field(default_factory=Counter)


class ModelStore:
    """A model lives while a graph or a frame in flight holds it, and no longer. Thread-safe."""

    def __init__(self, device: Device, engine_choice: str, tuning: PoolSizes) -> None:
        engine_candidates(engine_choice, device)
        self.device = device
        self.names = ModelNames()
        # See `Agenda.legacy`.
        self.legacy = False
        self._engine_choice = engine_choice
        self._tuning = tuning
        self._loading = threading.Lock()
        self._closed = False
        self._models = weakref.WeakValueDictionary[tuple[ModelSpec, object], LoadedModel]()
        self._warm = weakref.WeakSet[LoadedModel]()
        self._counting = threading.Lock()
        self._usage: dict[tuple[ModelSpec, str], _Usage] = {}
        self._usage_of = weakref.WeakKeyDictionary[LoadedModel, _Usage]()
        self._preparer = executor("preparer", 1)
        self._compilers = executor("compiler", _COMPILING_THREADS)
        self._asking = threading.Lock()
        self._compiling: dict[tuple[LoadedModel, tuple[int, int]], Future[None]] = {}
        self._closing = threading.Event()
        self.pools = {device.name: InferencePool(device, tuning, self._tally)}

    def load(
        self, specs: Iterable[ModelSpec], running: Collection[ModelSpec] = ()
    ) -> dict[ModelSpec, LoadedModel]:
        """The models for these descriptions, each ready on every worker of its device.

        Their names differ from one another's, and from those of the `running` ones.
        """
        with self._loading:
            if self._closed:
                raise SettingsError("the pipeline is closed")
            specs = dict.fromkeys(specs)
            names = self.names.choose(specs, running) if specs and not self.legacy else {}
            keys = {spec: (spec, (names.get(spec), _file_stamps(spec))) for spec in specs}
            models = {spec: self._models.get(key) for spec, key in keys.items()}
            missing = [spec for spec, model in models.items() if model is None]
            pools = [self._pool_for(spec) for spec in missing]
            # Most of a load is ONNX Runtime's trial runs, which leave the GIL free.
            with executor("loader", min(4, cpu_count())) as loaders:
                try:
                    loaded = list(loaders.map(self._load, missing, pools, map(names.get, missing)))
                finally:
                    loaders.shutdown(cancel_futures=True)
            for spec, model in zip(missing, loaded, strict=True):
                models[spec] = self._models[keys[spec]] = model
                with self._counting:
                    key = spec, f"{model.name} {model.description.fingerprint}"
                    self._usage_of[model] = self._usage.setdefault(key, _Usage(_facts(model)))
            return {spec: model for spec, model in models.items() if model}

    def prepare(self, wanted: Iterable[tuple[LoadedModel, tuple[int, int]]]) -> list[Future[None]]:
        """Make models ready for these input sizes in the background, if they are not."""
        futures = []
        for model, size in wanted:
            streams = self.pools[model.device.name].streams
            if all(model.is_prepared(stream, size) for stream in streams):
                continue
            if model.engine.compiles_each_shape:
                futures.append(self._compile(model, size, streams))
            elif isinstance(model.device, GpuDevice):
                futures.append(self._preparer.submit(_prepare, model, size, streams))
        return futures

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
        """Give GPU models a first batch, which compiles kernels while no live frame is waiting."""
        for model in models:
            stream = self.pools[model.device.name].streams[0]
            if isinstance(stream, GpuStream) and model not in self._warm:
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
            pool = InferencePool(device, PoolSizes.for_device(device), self._tally)
            self.pools = {**self.pools, name: pool}
        return self.pools[name]

    def _load(self, spec: ModelSpec, pool: InferencePool, name: str | None) -> LoadedModel:
        at_home = pool.device is self.device
        threads = (self._tuning if at_home else PoolSizes.for_device(pool.device)).engine_threads
        engine = spec.settings.engine or (self._engine_choice if at_home else "auto")
        named = settings.model(spec, name=name) if name else spec
        model = load_model(
            named, pool.device, pool.streams, engine, threads, self._closing, self.legacy
        )
        if name:
            # A job's fingerprint covers only what the user has said.
            given = msgspec.structs.replace(model.description.given, name=Path(spec.file).stem)
            model.description = replace(model.description, given=given)
        return model

    def _tally(
        self, model: LoadedModel, size: tuple[int, int], row_count: int, seconds: float
    ) -> None:
        with self._counting:
            usage = self._usage_of[model]
            usage.batches += 1
            usage.seconds += seconds
            usage.rows_by_size[size] += row_count

    def put_first(self, models: Collection[LoadedModel]) -> None:
        """In reports these get their plain names, and those that they replaced a number."""
        with self._counting:
            current = {self._usage_of[model] for model in models}
            self._usage = dict(sorted(self._usage.items(), key=lambda item: item[1] not in current))

    def report(self, only: Collection[LoadedModel] | None = None) -> dict[str, Any]:
        """Each model's part of the summary, by a name that is made distinct."""
        report, uses = {}, Counter[str]()
        with self._counting:
            wanted = None if only is None else {self._usage_of[model] for model in only}
            for usage in self._usage.values():
                if wanted is not None and usage not in wanted:
                    continue
                name = usage.facts["name"]
                uses[name] += 1
                report[name if uses[name] == 1 else f"{name}~{uses[name]}"] = usage.facts | {
                    "batches": usage.batches,
                    "batch_seconds": round(usage.seconds, 3),
                    "images": usage.rows_by_size.total(),
                    "input_sizes": [f"{width}x{height}" for height, width in usage.rows_by_size],
                }
        return report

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


def _prepare(model: LoadedModel, size: tuple[int, int], streams: list[Stream]) -> None:
    with errors_naming(model.file):
        model.compile(size)
    for stream in streams:
        with stream.lock, model.device.activate(), errors_naming(model.file):
            model.prepare(stream, size)


def _file_stamps(spec: ModelSpec) -> object:
    """Changes when the model's file or its settings file is replaced."""
    files = [Path(spec.file), *sidecar_paths(Path(spec.file))]
    return tuple((s.st_size, s.st_mtime_ns) for s in map(os.stat, filter(os.path.isfile, files)))


def _facts(model: LoadedModel) -> dict[str, Any]:
    return {
        "name": model.name,
        "file": model.file,
        "task": model.settings.task,
        "head": model.settings.head,
        "fingerprint": model.description.fingerprint,
        "device": model.device.name,
        "engine": model.engine.name,
        "precision": model.engine.precision,
        "batch_size": model.batch_size,
    }
