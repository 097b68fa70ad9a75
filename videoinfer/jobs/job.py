"""Runs a graph over a list of files into an output folder."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..devices.base import Device
from ..graph.builder import Graph
from ..media.sources import Source
from ..runtime.scheduler import Scheduler
from ..runtime.tuning import Tuning
from .folder import OutputFolder


class Job:
    """`start` raises if nothing can run, and leaves the folder alone; `finish` does the work.

    Attributes:
        label_counts: For each source, how many objects of each label have been written.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        graph: Graph,
        out: Path,
        *,
        device: Device,
        engine: str = "auto",
        overwrite: bool = False,
        tuning: Tuning | None = None,
    ) -> None:
        self.label_counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._sources = sources
        self._folder = OutputFolder(out, [source.name for source in sources], overwrite=overwrite)
        self._scheduler = Scheduler(graph, device, engine, tuning or Tuning.for_device(device))

    def start(self) -> None:
        try:
            self._scheduler.add(self._sources)
            self._folder.start()
        except BaseException:
            self._scheduler.close()
            raise

    def finish(self) -> None:
        """Write results until every source has ended. The summary is written whatever happens."""
        scheduler = self._scheduler
        try:
            while delivery := scheduler.take():
                source, records = delivery.source, delivery.records
                if records:
                    self._folder.write(records)
                    source.count(records, 0, len(records.frames))
                    self.label_counts[source.name].update(records.objects.labels.tolist())
                else:
                    self._folder.close_source(source.name)
                scheduler.acknowledge(delivery)
        except Exception as error:
            scheduler.close(f"the run failed: {error}")
            raise
        finally:
            scheduler.close()
            self._folder.finish(self.summary())

    def stop(self) -> None:
        """Make `finish` return after the write in hand. Safe in a signal handler."""
        self._scheduler.interrupt()

    def progress(self) -> tuple[float, int]:
        """The share of the job that is done, and the frames written. Safe from any thread."""
        sources = list(self._scheduler.sources.values())
        return sum(s.share_done for s in sources) / len(self._sources), sum(
            s.processed for s in sources
        )

    def summary(self) -> dict[str, Any]:
        return self._scheduler.summary()
