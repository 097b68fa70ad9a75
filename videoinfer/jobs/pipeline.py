"""One process's part of a job: a pipeline, its sources' fingerprints, and the folder's sinks."""

from collections.abc import Callable, Collection, Sequence
from functools import partial

from ..errors import SettingsError, VideoInferError
from ..graph.ops.output import options_for
from ..graph.plan import CompiledGraph
from ..runtime.core import PipelineCore
from ..sinks.base import Sink
from ..sinks.checkpoint import decrypt
from ..sinks.jsonl import JsonlSink
from ..sinks.live_jsonl import LiveJsonlSink
from ..sinks.output_dir import OutputDir
from ..sinks.publish import PublishSink
from ..sources.spec import SourceSpec
from .checkpoint_store import SourceEntry
from .checkpoint_writer import CheckpointWriter
from .fingerprint import Fingerprints
from .index_plan import IndexUse


def parquet_sink(
    folder: OutputDir, on_error: Callable[[], None], is_stopped: Callable[[], bool]
) -> Sink:
    """pyarrow is an extra, and is loaded only here."""
    try:
        from ..sinks.parquet import ParquetSink
    except ImportError as error:
        raise SettingsError(
            f"--parquet needs pyarrow ({error}). Install videoinfer with its [parquet] extra."
        ) from error
    return ParquetSink(folder, on_error, is_stopped)


class JobPipeline:
    """What a `Job` runs in its own process, and a `Worker` in each of its.

    Attributes:
        sinks: For `PipelineCore.run`. There are none until `write_to`.
        index_uses: By fingerprint, for those of the compiled graphs that index or pixelate.
    """

    def __init__(self, core: PipelineCore) -> None:
        self.core = core
        self.sinks: list[Sink] = []
        self.index_uses: dict[str, IndexUse] = {}
        self.jsonl: JsonlSink | None = None
        self._live_jsonl: LiveJsonlSink | None = None
        self._checkpoints: CheckpointWriter | None = None
        self._fingerprints = Fingerprints(core.config)

    def write_to(
        self,
        folder: OutputDir,
        store: Callable[[Collection[SourceEntry]], None],
        *,
        locking: bool = False,
    ) -> None:
        """`store` puts entries into the ledger. `locking` is as for `JsonlSink`."""
        core = self.core
        self._live_jsonl = LiveJsonlSink(folder, core.config, core.fail)
        self.jsonl = JsonlSink(folder, self._live_jsonl, locking=locking)
        published = partial(core.publishers.flush, None)
        self._checkpoints = CheckpointWriter(folder, self.jsonl, store, published, core.interrupt)
        self.sinks = [self._checkpoints, self.jsonl]

    def watch_cameras(self) -> None:
        """As the consumer loop's tick."""
        if self._live_jsonl:
            self._live_jsonl.watch(self.core.cameras())

    def compile(self, specs: Sequence[SourceSpec]) -> list[tuple[CompiledGraph, str]]:
        """Each source's graph, with its fingerprint."""
        graphs = list(zip(specs, self.core.compile(specs), strict=True))
        for spec, graph in graphs if self.core.config.checkpoints else ():
            if not spec.is_live:
                self.core.publishers.expect_file(spec.name, options_for(PublishSink, graph.nodes))
        compiled = [(graph, self._fingerprints.of(graph, spec.params)) for spec, graph in graphs]
        for graph, fingerprint in set(compiled):
            if any(use := IndexUse.of(graph)):
                self.index_uses[fingerprint] = use
        return compiled

    def fingerprint_if_buildable(self, spec: SourceSpec) -> str:
        try:
            return self.compile([spec])[0][1]
        except VideoInferError:
            return ""

    def add(
        self,
        specs: Sequence[SourceSpec],
        graphs: Sequence[CompiledGraph],
        entries: Sequence[SourceEntry],
    ) -> None:
        """Start each source from its entry."""
        starts = {}
        for spec, entry in zip(specs, entries, strict=True):
            start = entry.start
            if self.jsonl and self._checkpoints:
                self.jsonl.expect(spec.name, entry.size, entry.labels)
                if not spec.is_live:
                    self._checkpoints.expect(entry)
                if isinstance(start, tuple):
                    start = decrypt(start[0], spec.params), start[1]
            starts[spec.name] = start
        self.core.add(specs, graphs, starts)
