"""Results from workers, sent back to the process that asked for them."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

from msgspec.structs import replace

from ...results import Result
from ...runtime.history import IDS_SKIPPED_AFTER_CRASH, CameraHistory
from ...sources.spec import SourceSpec
from ..brief import Brief
from ..checkpoint_store import SourceEntry
from ..sizes import longest_first
from ..tracks import FurtherTracks
from .coordinator import Coordinator, CoordinatorEvent, WorkerLost
from .messages import Ended, Launcher, Results

log = logging.getLogger(__name__)


def results_from(
    hosts: Launcher, brief: Brief, sources: Sequence[SourceSpec], reports: dict[str, dict[str, Any]]
) -> Iterator[Result]:
    """Each frame of a file comes once, also if its worker dies. `reports` gains each that ends."""
    with closing(hosts):
        crew = Coordinator(hosts, brief, writes=False)
        graphs = zip(sources, crew.describe(sources).graphs, strict=True)
        entries = {
            source.name: SourceEntry(source.name, b"", graph or "") for source, graph in graphs
        }
        histories = {source.name: CameraHistory() for source in sources if source.is_live}
        entries |= {name: replace(entries[name], history=own) for name, own in histories.items()}
        next_frames = {source.name: 0 for source in sources if not source.is_live}
        tracks = FurtherTracks(sources, {})
        crew.begin(longest_first(sources), entries)
        while crew.is_at_work:
            events: list[CoordinatorEvent] = []
            crew.step(events.extend)
            for event in events:
                match event:
                    case Results(name, records, start):
                        if start:
                            checkpoint, stamp = start
                            entries[name] = replace(
                                entries[name], checkpoint=checkpoint, stamp=stamp
                            )
                        if name in histories:
                            histories[name].add(records)
                        for index, frame in enumerate(records.frames):
                            if frame >= next_frames.get(name, 0):
                                yield records.result(index)
                        if name in next_frames and records.frames:
                            next_frames[name] = max(next_frames[name], records.frames[-1] + 1)
                    case Ended(name, report):
                        reports[name] = report
                        for track in tracks.new(name, report):
                            entries[track.name] = SourceEntry(track.name, b"", "")
                            next_frames[track.name] = 0
                            crew.add([track])
                    case WorkerLost():
                        for name in histories.keys() & {source.name for source in event.again}:
                            histories[name].next_id += IDS_SKIPPED_AFTER_CRASH
                        for source in event.given_up:
                            log.warning("%s", message := event.verdict(source))
                            reports[source.name] = {"status": "failed", "message": message}
        if crew.failure:
            raise crew.failure
