"""The files of a folder as one source in a pipeline."""

import logging
from pathlib import Path

from ..errors import SourceError
from ..graph.batch import FrameBatch
from ..graph.plan import ExecutionPlan
from ..media.decode.joined_reader import JoinedReader
from ..media.decode.resume_point import ResumePoint
from ..sinks.checkpoint import Checkpoint
from ..sinks.index.sink import IndexSink
from ..sources.joined_signature import JoinedSignature, joined_change
from ..sources.spec import GROWN, FileSignature
from ..stats import JoinStats, SourceStats
from .file_source import FileBatch, FileSource, Reader

log = logging.getLogger(__name__)

# So far from the end, checkpoints come this often, to go on from when the folder gains files.
_LAST_FRAMES, _LAST_INTERVAL_FRAMES = 128, 48


class JoinedSource(FileSource):
    """A file source whose reader goes from file to file. Each batch is of one of them."""

    _signing: JoinedSignature | None = None
    _join_stats: JoinStats | None = None
    # How many of the reader's gaps the graph has been told of.
    _cuts = 0
    _insists_from = 0

    def _resume(self, checkpoint: Checkpoint, signature: FileSignature) -> None:
        super()._resume(checkpoint, signature)
        if joined := checkpoint.resume_point.joined:
            self._join_stats = joined.stats

    def _sign(self, path: Path) -> None:
        change = joined_change(self.signature, self.spec) if self.signature else None
        if change and change != GROWN:
            raise SourceError(f"it has changed ({change}); read it again with --overwrite")
        is_indexed = IndexSink in self._current_plan().outputs
        self._signing = JoinedSignature(self.spec, self.signature, is_indexed)

    def _new_reader(self, start: ResumePoint | None) -> JoinedReader:
        on_open = self._signing.add if self._signing else lambda *_: None
        options, hints = self._context.decoding, self._hints
        return JoinedReader(self.spec, options, start=start, hints=hints, on_open=on_open)

    def _read_batch(self, reader: Reader) -> bool:
        assert isinstance(reader, JoinedReader)
        file = reader.file
        try:
            is_at_frame = reader.catch_up()
        finally:
            self._join_stats, self._lost = reader.stats, reader.lost
        if reader.file != file:
            self._size_batches(reader)
        if not is_at_frame:
            return True
        waiting = len(self._awaiting_models)
        has_more = super()._read_batch(reader)
        if len(self._awaiting_models) > waiting:
            self._check_checkpoint(self._awaiting_models[-1][0], reader)
        if not has_more and (said := _in_words(reader.stats)):
            log.warning("%s: %s", self.name, said)
        return has_more

    def _is_near_end(self, reader: Reader) -> bool:
        is_near = 0 <= reader.expected_frames - reader.number < _LAST_FRAMES
        return is_near and bool(self._signing) and reader.number >= self._insists_from

    def _wants_checkpoint(self, reader: Reader) -> bool:
        return super()._wants_checkpoint(reader) or self._is_near_end(reader)

    def _check_checkpoint(self, batch: FileBatch, reader: JoinedReader) -> None:
        if reader.cuts != self._cuts:
            # It would not hold the gap, which the graph has yet to be told of.
            batch.pending_checkpoint = None
        if batch.pending_checkpoint and self._signing:
            self.signature = self._signing.so_far()
            batch.insists = self._is_near_end(reader)
            if batch.insists:
                self._insists_from = reader.number + _LAST_INTERVAL_FRAMES

    def _admit(self, batch: FileBatch, plan: ExecutionPlan) -> None:
        reader = self._reader
        assert isinstance(reader, JoinedReader)
        batch.file, batch.decoded_wall_times = reader.file, reader.wall_times(batch.times)
        batch.follows_cut = batch.follows_outage = reader.cuts != self._cuts
        self._select(batch, plan)
        # No step sees an empty batch.
        if batch.numbers:
            self._cuts = reader.cuts

    def _require_unchanged(self, path: Path) -> None:
        self.signature = self._signing.so_far() if self._signing else None
        super()._require_unchanged(path / self.spec.parts[-1].name)

    def _complete(self, batch: FrameBatch, plan: ExecutionPlan) -> None:
        assert isinstance(batch, FileBatch)
        for index in range(len(batch)):
            batch.results.extras.setdefault(index, {})["file"] = batch.file
        super()._complete(batch, plan)

    def _full_message(self, fault: str | None) -> str | None:
        # Not one of the notices, which a checkpoint would keep when more files have come.
        said = _in_words(self._join_stats) if self._join_stats else None
        return super()._full_message("; ".join(filter(None, [fault, said])))

    def stats(self) -> SourceStats:
        stats = super().stats()
        stats.joined = self._join_stats
        return stats


def _in_words(stats: JoinStats) -> str:
    said = []
    if stats.gaps:
        is_known = all(gap.seconds for gap in stats.gaps)
        length = f"{stats.gap_seconds:,.1f} s in all" if is_known else "unknown length"
        said.append(f"{stats.gap_count:,} gap(s) of {length}, first before {stats.gaps[0].file}")
    if stats.overlaps:
        said.append(
            f"{stats.overlap_count:,} overlap(s) of {stats.overlap_seconds:,.1f} s in all were "
            f"read once, first in {stats.overlaps[0].file}"
        )
    return "; ".join(said)
