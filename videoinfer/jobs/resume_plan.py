"""What a job has to do with its files, and what its folder's ledger says of them."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from ..config import RunConfig
from ..errors import OutputError
from ..runtime.core import PLACEHOLDER_SOURCE
from ..sinks.checkpoint import Checkpoint
from ..sinks.output_dir import OutputDir, size_of
from ..sinks.publishing.spool_files import forget_run
from ..sources.spec import GROWN, SourceSpec
from ..stats import STOPPED, SourceStats
from .checkpoint_store import CheckpointStore, SourceEntry
from .file_list import FurtherVideoTracks, change_of, keep_names, longest_first
from .index_plan import IndexPlan, IndexUse

log = logging.getLogger(__name__)

# Loads the sources' models, and gives the fingerprints of their graphs. A graph that cannot be
# built raises if the flag is set, and otherwise gives "".
GraphsOf = Callable[[Sequence[SourceSpec], bool], list[str]]
# In place of the fingerprint of a graph that cannot be built without params.
_NEEDS_PARAMS = "none"
_INDEX_ADVICE = (
    " An index is made as the video is read, so adding one, or changing its model, needs "
    "--overwrite too. That keeps the entries of other models."
)


class ResumePlan:
    """Decides which files to skip, resume or read again, and holds the folder's ledger.

    `decide` changes nothing in the folder. From `begin` until `close`, other runs are kept out.

    Attributes:
        sources: The job's files, under the names that they have in this folder.
        to_run: Those that are not finished, longest first.
        finished_before: How many of them earlier runs have finished.
        entries: As in the ledger, for all the files that the summary covers.
        label_counts: For each source, how many objects of each label earlier runs have written.
        legacy: From `claim` on, whether this job adds to results of version 0.1.0. It cannot change
            its settings, so its models keep that version's names and are not refused.
    """

    def __init__(self, files: Sequence[SourceSpec], folder: OutputDir, config: RunConfig) -> None:
        self.sources = list(files)
        self.to_run: list[SourceSpec] = []
        self.finished_before = 0
        self.legacy = False
        self.entries: dict[str, SourceEntry] = {}
        self.label_counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._folder = folder
        self._index = IndexPlan(folder)
        self._overwrite = config.overwrite
        self._decoding = {"rate": config.rate, "untagged_matrix": config.untagged_matrix}
        self._ledger: CheckpointStore | None = None
        self._earlier: dict[str, SourceEntry] = {}
        self._forgotten: list[str] = []
        self._redone: list[str] = []
        self._grown: list[str] = []
        self._spared: dict[str, SourceStats] = {}

    def claim(self) -> None:
        """Call it first, so that a folder which is in use is refused before any model loads."""
        folder = self._folder
        if os.path.lexists(CheckpointStore.path_in(folder.path)):
            self._ledger = CheckpointStore(folder.path)
            self._earlier = self._ledger.entries()
            self.legacy = not self._overwrite and any(
                entry.legacy and entry.size and folder.has_results(name)
                for name, entry in self._earlier.items()
            )
        elif os.path.lexists(folder.summary_path) and not self._overwrite:
            raise OutputError(
                f"{folder.summary_path} exists, and there is no record of what made it. "
                "Choose another --out, or replace it with --overwrite."
            )

    def decide(self, graphs_of: GraphsOf, index_uses: Mapping[str, IndexUse]) -> None:
        """`index_uses` is as in `JobPipeline`, and is filled by `graphs_of`."""
        folder, overwrite, earlier = self._folder, self._overwrite, self._earlier
        self.sources = keep_names(self.sources, earlier, folder)
        self._tracks = FurtherVideoTracks(self.sources, earlier, folder.has_results)
        for name in [source.name for source in self.sources if source.name in earlier]:
            self.sources += self._tracks.new(name, earlier[name].report)
        conflicts, to_run = _Conflicts(folder, earlier), []
        bare_graph = cache(lambda: graphs_of([PLACEHOLDER_SOURCE], False)[0] or _NEEDS_PARAMS)
        for source, graph in zip(self.sources, graphs_of(self.sources, True), strict=True):
            name, path = source.name, os.fsencode(source.location)
            if overwrite and folder.has_results(name) and not os.path.isfile(source.first_file):
                self._spare(name, "no such file; its earlier results are left as they are")
                continue
            use = index_uses.get(graph, IndexUse())
            conflicts.indexes |= use.indexes
            kept = None if overwrite else conflicts.progress(source, graph)
            if change := conflicts.changed.get(name):
                self._spare(
                    name,
                    f"it has changed since its results were written: {change}. They are left as "
                    f"they are; to make them again, delete {name}.jsonl* or use --overwrite",
                )
                continue
            # Results that could not be made again stand.
            can_redo = (overwrite or name in earlier) and os.path.isfile(source.first_file)
            if kept and can_redo and not self._index.can_go_on(source, earlier[name], use):
                kept = None
            if can_redo and not kept:
                self._redone.append(name)
            elif kept and not kept.finished and earlier[name].finished:
                self._grown.append(name)
            entry = kept or self._new_entry(source, graph, use.pixelated)
            bare = bare_graph() if source.params else None
            entry = replace(entry, path=path, bare_graph=bare, legacy=self.legacy, **self._decoding)
            start_time = source.start_time or entry.start_time
            self.entries[name] = replace(entry, start_time=start_time, is_set_aside=False)
            if kept:
                self.label_counts[name].update(kept.labels)
            if not entry.finished:
                to_run.append(source)
        self.to_run = longest_first(to_run)
        self.finished_before = len(self.sources) - len(to_run) - len(self._spared)
        # The summary goes on covering earlier runs' files, so they must have the same graph.
        others = [
            entry
            for name, entry in earlier.items()
            if name not in self.entries and name not in self._spared and folder.has_results(name)
            if not entry.is_set_aside
        ]
        plain = [SourceSpec(entry.name, Path()) for entry in others if entry.bare_graph is None]
        graphs = dict(zip((s.name for s in plain), graphs_of(plain, False), strict=True))
        for entry in others:
            if entry.bare_graph is None:
                has_same_graph = graphs[entry.name] == entry.graph
            else:
                has_same_graph = entry.bare_graph in ("", bare_graph())
            if has_same_graph:
                self.entries[entry.name] = entry
            elif overwrite:
                self._forgotten.append(entry.name)
            else:
                conflicts.other_graph(entry.name)
        conflicts.require_no_conflict()

    def _new_entry(self, source: SourceSpec, graph: str, pixelated: tuple[str, ...]) -> SourceEntry:
        entry = SourceEntry(source.name, os.fsencode(source.location), graph, track=source.track)
        entry = replace(entry, legacy=self.legacy, pixelated=pixelated, **self._decoding)
        entry = replace(entry, start_time=source.start_time)
        return self._index.start_again(source, entry, self._earlier.get(source.name))

    def _spare(self, name: str, cause: str) -> None:
        """The file fails alone. Results that could not be made again are not removed."""
        message = f"{name}: {cause}"
        log.warning("%s", message)
        self._spared[name] = SourceStats(status="failed", message=message)

    def begin(self, *, publishes: bool) -> None:
        folder, entries = self._folder, self.entries
        if not self._ledger:
            self._ledger = CheckpointStore(folder.path)
            if self._ledger.entries():
                raise OutputError(f"another run has just used {folder.path}. Start this one again.")
        # It would describe files that are about to change.
        folder.remove(folder.summary_path)
        if self._overwrite:
            forget_run(folder.path)
        self._index.begin(self._redone)
        for name in self._redone:
            folder.remove_results(name)
        for name in self._grown:
            folder.mark_unfinished(name)
        indexed = filter(self._index.has_entries, self._forgotten)
        set_aside = [replace(self._earlier[name], is_set_aside=True) for name in indexed]
        self._ledger.store([*entries.values(), *set_aside], self._forgotten)
        self.complete(name for name, entry in entries.items() if entry.finished)
        if self._forgotten:
            log.warning(
                "The results of %d other source(s), such as %s, are from another model or graph. "
                "They stay in the folder, but not in the summary.",
                len(self._forgotten),
                self._forgotten[0],
            )
        resuming = sum(entries[source.name].checkpoint is not None for source in self.to_run)
        if resuming or self.finished_before:
            log.info(
                "Resuming: %d of %d files are finished, and %d go on from a checkpoint.",
                self.finished_before,
                len(self.sources),
                resuming,
            )
        if self.finished_before and publishes:
            log.warning("The records of finished files are not published again.")

    def complete(self, finished: Iterable[str]) -> None:
        """Give these files their names and tables, in case a crash came first."""
        for name in finished:
            if size_of(path := self._folder.finished_path(name)) is None:
                self._folder.mark_finished(name)
            else:
                self._folder.announce(path)

    def store(self, entries: Collection[SourceEntry]) -> None:
        """For one thread at a time."""
        assert self._ledger
        self._ledger.store(entries)
        self.entries.update((entry.name, entry) for entry in entries)

    def renew(self) -> None:
        """Make the ledger again if it has been deleted."""
        if self._ledger and self._ledger.renew():
            self._ledger.store(list(self.entries.values()))

    def add_tracks(self, name: str, stats: SourceStats) -> list[SourceSpec]:
        """The further tracks that a file has turned out to have. Their entries lack a graph."""
        tracks = self._tracks.new(name, stats)
        for source in tracks:
            self._folder.remove_results(source.name)
            main = self.entries[name]
            entry = self._new_entry(source, "", main.pixelated)
            self.entries[source.name] = replace(entry, bare_graph=main.bare_graph)
        self._index.begin(redone=())
        self.sources += tracks
        return tracks

    def share(self, files_done: float) -> float | None:
        """Of the job's files, with so many done by this run. None if it has only cameras."""
        return (self.finished_before + files_done) / len(self.sources) if self.sources else None

    def with_earlier(self, running: Mapping[str, SourceStats]) -> dict[str, SourceStats]:
        """The statistics of this run, among those of the files that earlier runs have read."""
        running, merged = {**running, **self._spared}, {}
        for name, entry in self.entries.items():
            if stats := running.get(name, entry.report):
                has_results = stats.processed or stats.failed
                is_unstored = stats.finished and has_results and not entry.finished
                merged[name] = stats.cut_short(f"{name}: {STOPPED}") if is_unstored else stats
        return merged | {name: stats for name, stats in running.items() if name not in merged}

    def close(self) -> None:
        if self._ledger:
            self._ledger.close()


@dataclass
class _Conflicts:
    """Holds files against what the folder has, and gathers the reasons to refuse the job.

    Attributes:
        changed: By name, how each file differs that is no longer the one its results came from.
        indexes: Whether the graph of any has an `index`.
    """

    folder: OutputDir
    entries: Mapping[str, SourceEntry]
    changed: dict[str, str] = field(default_factory=dict)
    reasons: list[str] = field(default_factory=list)
    indexes: bool = False
    _has_other_graph: bool = False

    def progress(self, source: SourceSpec, graph: str) -> SourceEntry | None:
        """The entry from which a source goes on or is finished, or None to start it."""
        name, entry = source.name, self.entries.get(source.name)
        finished, unfinished = self.folder.finished_path(name), self.folder.unfinished_path(name)
        finished_size, unfinished_size = size_of(finished), size_of(unfinished)
        if finished_size is None and unfinished_size is None:
            return None
        path = unfinished if finished_size is None else finished
        size = finished_size or unfinished_size or 0
        if not entry or (finished_size is not None and not entry.finished):
            self.reasons.append(f"{path} exists, and there is no record of what made it")
        elif entry.graph != graph:
            self.other_graph(name)
        elif (change := change_of(entry, source)) and change != GROWN:
            self.changed[name] = change
        elif size < entry.size or (entry.finished and size != entry.size):
            self.reasons.append(f"{path} has been changed since it was written")
        elif entry.finished and not change:
            return entry
        else:
            start = entry.resume_point if entry.finished else entry
            if start and start.checkpoint and self._has_video(name, start.checkpoint):
                return start
        return None

    def _has_video(self, name: str, checkpoint: Checkpoint) -> bool:
        """Without the start of its video, a source can only begin again."""
        size = checkpoint.video_bytes
        return size is None or size <= (size_of(self.folder.unfinished_video_path(name)) or 0)

    def other_graph(self, name: str) -> None:
        self._has_other_graph = True
        self.reasons.append(
            f"the results of {name} in {self.folder.path} are from another model, graph or setting"
        )

    def require_no_conflict(self) -> None:
        if self.reasons:
            more = len(self.reasons) - 1
            raise OutputError(
                f"{self.reasons[0]}{f' (and {more:,} more cannot be kept)' if more else ''}. "
                "Choose another --out, or start again with --overwrite. To make only some "
                "results again, delete their files."
                + (_INDEX_ADVICE if self.indexes and self._has_other_graph else "")
            )
