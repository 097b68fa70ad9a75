"""A job: what it does with its output folder, and reading its sources in this process."""

import dataclasses
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from ..config import RunConfig
from ..devices.base import Device
from ..graph.builder import Graph
from ..graph.plan import CompiledGraph
from ..runtime.core import PipelineCore
from ..runtime.file_source import FileSource
from ..sinks.base import OnEnd, Sink, SinkSource
from ..sinks.history import load_history, with_absent_cameras
from ..sinks.index.store import IndexStore
from ..sinks.output_dir import OutputDir
from ..sinks.retention import Retention
from ..sinks.timezone import store_timezone
from ..sources.spec import SourceSpec
from ..stats import RunSummary
from ..util.timezones import DEFAULT_TIMEZONE
from .checkpoint_store import SourceEntry
from .early_decoders import opening_decoders
from .pipeline import JobPipeline, parquet_sink
from .process import at_speed, few_cores
from .resume_plan import ResumePlan


class BaseJob(ABC):
    """Sources in, a folder of results out, whichever processes read the sources.

    Call `start`, `finish` and `close`. If nothing can run, `start` raises and changes no file.

    Attributes:
        passed_over: For the summary: what a scan of the sources' folders has left out.
    """

    def __init__(self, sources: Sequence[SourceSpec], config: RunConfig) -> None:
        assert config.out
        self.passed_over: dict[str, Any] | None = None
        self._config = dataclasses.replace(config, checkpoints=True)
        self._timezone = config.timezone or DEFAULT_TIMEZONE
        self._cameras = [source for source in sources if source.is_live]
        self._folder = OutputDir(config.out)
        self._parquet: list[Sink] = []
        self._retention = Retention(self._folder, config, lambda: sources)
        self._is_closing = False
        files = [source for source in sources if not source.is_live]
        self._plan = ResumePlan(files, self._folder, config)

    def start(self) -> None:
        try:
            if self._config.parquet:
                self._parquet = [parquet_sink(self._folder, self.stop, self._gives_up)]
            self._plan.claim()
            self._config = dataclasses.replace(self._config, legacy=self._plan.legacy)
            self._start()
            store_timezone(self._folder.path, self._timezone)
            if self._cameras:
                self._folder.announce_recordings()
            if self._cameras or self._config.keep or self._config.max_disk:
                self._folder.file_sources = self._plan.entries
                self._retention.start()
            if not (self._plan.to_run or self._cameras):
                # Nothing will be written, so no writer does what an earlier run left undone.
                with IndexStore(self._folder.path) as index:
                    index.update_segments(self._gives_up)
        except BaseException:
            self.close()
            raise

    @abstractmethod
    def _start(self) -> None:
        """Have the resume plan decide and begin, and set its sources going."""

    @abstractmethod
    def finish(self) -> None:
        """Write results until every source has ended, and then the summary, whatever happens.

        Batches may still be running when it returns; `close` waits for them.
        """

    @abstractmethod
    def stop(self) -> None:
        """Make `finish` return after the write in hand. Safe in a signal handler."""

    def _gives_up(self) -> bool:
        """Whether it has been stopped or has failed, so that the last tables are not waited for."""
        return self._is_closing

    def close(self) -> None:
        self._is_closing = True
        self._retention.close()
        for sink in self._parquet:
            sink.close()
        self._plan.close()

    def _camera_entry(self, name: str, graph: str = "") -> SourceEntry:
        return SourceEntry(name, b"", graph, history=load_history(self._folder, name))

    def _write_summary(self) -> None:
        self._folder.write_summary(with_absent_cameras(self._folder, self.summary()))

    def summary(self) -> RunSummary:
        summary = self._run_summary()
        summary.passed_over, summary.timezone = self.passed_over, self._timezone
        summary.sources = self._plan.with_earlier(summary.sources)
        return summary

    @abstractmethod
    def _run_summary(self) -> RunSummary: ...

    @property
    def source_names(self) -> list[str]:
        """This job's own. The summary also has those of earlier jobs in the folder."""
        return [source.name for source in (*self._plan.sources, *self._cameras)]

    @property
    @abstractmethod
    def label_counts(self) -> Mapping[str, Counter[str]]:
        """For each source, how many objects of each label have been written."""

    @abstractmethod
    def progress(self) -> tuple[float | None, int]:
        """The share of the files that is done, and the frames written. Safe from any thread."""


class Job(BaseJob):
    """A job that reads its sources in this process."""

    _pipeline: JobPipeline | None = None

    def __init__(
        self, sources: Sequence[SourceSpec], graph: Graph, config: RunConfig, device: Device
    ) -> None:
        super().__init__(sources, config)
        self._graph, self._device = graph, device

    def _start(self) -> None:
        self._core = core = PipelineCore(self._graph, self._config, self._device)
        self._pipeline = pipeline = JobPipeline(core)
        plan, graphs = self._plan, dict[str, CompiledGraph]()

        def fingerprints(sources: Sequence[SourceSpec], strictly: bool) -> list[str]:
            if not strictly:
                return list(map(pipeline.fingerprint_if_buildable, sources))
            compiled = pipeline.compile(sources)
            graphs.update((s.name, graph) for s, (graph, _) in zip(sources, compiled, strict=True))
            return [fingerprint for _, fingerprint in compiled]

        with opening_decoders(plan.sources, core.context):
            live_graphs = core.compile(self._cameras)
            cameras = [self._camera_entry(camera.name) for camera in self._cameras]
            plan.decide(fingerprints, pipeline.index_uses)
        plan.begin(publishes=bool(core.publishers.stats()))
        pipeline.write_to(self._folder, plan.store)
        pipeline.add(
            [*plan.to_run, *self._cameras],
            [*(graphs[source.name] for source in plan.to_run), *live_graphs],
            [*(plan.entries[source.name] for source in plan.to_run), *cameras],
        )

    def finish(self) -> None:
        assert self._pipeline
        sinks = [OnEnd(self._add_video_tracks), *self._pipeline.sinks, *self._parquet]
        with at_speed(), few_cores(on_gpu=self._device.name != "cpu"):
            self._core.run(sinks, self._tick if self._cameras else None, self._write_summary)

    def _tick(self) -> None:
        assert self._pipeline
        # A job with cameras outlasts the deletion of its folder.
        self._plan.renew()
        self._pipeline.watch_cameras()

    def _add_video_tracks(self, ended: SinkSource) -> None:
        assert self._pipeline
        for source in self._plan.add_tracks(ended.name, ended.stats()):
            [(graph, fingerprint)] = self._pipeline.compile([source])
            entry = replace(self._plan.entries[source.name], graph=fingerprint)
            self._pipeline.add([source], [graph], [entry])

    def stop(self) -> None:
        if self._pipeline:
            self._core.interrupt()

    def _gives_up(self) -> bool:
        return super()._gives_up() or self._core.interrupted

    def close(self) -> None:
        if self._pipeline:
            self._core.close()
            for sink in self._pipeline.sinks:
                sink.close()
        super().close()

    @property
    def label_counts(self) -> Mapping[str, Counter[str]]:
        jsonl = self._pipeline and self._pipeline.jsonl
        return self._plan.label_counts | (jsonl.label_counts if jsonl else {})

    def progress(self) -> tuple[float | None, int]:
        sources = list(self._core.sources.values())
        done = sum(source.share_done for source in sources if isinstance(source, FileSource))
        return self._plan.share(done), sum(s.processed - s.processed_before for s in sources)

    def _run_summary(self) -> RunSummary:
        return self._core.summary()
