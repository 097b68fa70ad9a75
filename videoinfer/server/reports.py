"""What a shard tells of itself: for the routes and metrics, and for a camera that starts again."""

import hashlib
from functools import lru_cache
from typing import TYPE_CHECKING

from msgspec import Struct, field
from msgspec.structs import replace

from ..jobs.cluster.messages import Event
from ..models.settings import ModelSpec
from ..sinks.history import IDS_SKIPPED_AFTER_CRASH, CameraHistory
from ..stats import OUTCOMES, ModelStats, RunSummary, SourceStats
from .feed import EncodedEvent

if TYPE_CHECKING:
    from ..runtime.live_source import LiveSource
    from ..sinks.live_jsonl import LiveJsonlSink

COUNTERS = *OUTCOMES, "unwritten", "reconnects"


class CameraReport(Struct):
    """A camera's state.

    Attributes:
        latency_counts: For each of `LATENCY_BOUNDS`, and for the rest.
        history: Its ids and totals, if no folder has them.
        good_revision: See `LiveSource`.
        inherited: How much of each of `COUNTERS` it had in the folder before this server ran it.
    """

    stats: SourceStats
    queued: int = 0
    latency_counts: list[int] = []
    latency_seconds: float = 0.0
    history: CameraHistory | None = None
    good_revision: int = -1
    inherited: dict[str, int] = {}


def history_of(
    name: str, last: CameraReport | None, jsonl: "LiveJsonlSink | None"
) -> CameraHistory:
    """From the folder if there is one, and from its last report if it has run before."""
    if jsonl:
        history = jsonl.load_history(name)
        if last:
            # No record tells of these, and a counter must not fall.
            own = history.report
            for counter in ("skipped", "dropped", "unwritten", "reconnects"):
                setattr(own, counter, max(getattr(own, counter), getattr(last.stats, counter)))
            own.frames = sum(getattr(own, outcome) for outcome in OUTCOMES)
        return history
    if not (last and last.history):
        return CameraHistory()
    stats = replace(last.stats, frames=sum(getattr(last.stats, name) for name in OUTCOMES))
    next_id = last.history.next_id + IDS_SKIPPED_AFTER_CRASH
    return replace(last.history, next_id=next_id, report=stats)


def inherited_counts(history: CameraHistory, last: CameraReport | None) -> dict[str, int]:
    if last and last.inherited:
        return last.inherited
    return {counter: getattr(history.report, counter) for counter in COUNTERS}


def carry_over(last: CameraReport, camera: "LiveSource") -> None:
    """What no history has: its latencies, and that a reload which fails may be rolled back."""
    camera.good_revision = max(camera.good_revision, last.good_revision)
    latencies, worst = camera.latencies, (last.stats.latency_seconds or {}).get("max", 0)
    for bucket, frames in enumerate(last.latency_counts):
        latencies.counts[bucket] += frames
    latencies.total_seconds += last.latency_seconds
    latencies.worst_seconds = max(latencies.worst_seconds, worst)


@lru_cache(maxsize=1024)
def spec_key(spec: ModelSpec) -> str:
    """Tells apart models of one name, such as a file with two thresholds, in any process."""
    return hashlib.sha256(repr(spec).encode()).hexdigest()[:16]


class ShardReport(Event):
    """A shard's state.

    Attributes:
        number: Later ones have higher numbers, though they may arrive first.
        models: Those of the present graph. The summary also has the earlier ones.
        spec_keys: For each name among those, the `spec_key` of each model that has it.
        queues: By their metrics' names.
        events: The latest of those since its last report.
        is_stopped: Its pipeline was stopping, which makes all of its cameras `ended`.
    """

    summary: RunSummary
    number: int = 0
    cameras: dict[str, CameraReport] = field(default_factory=dict)
    models: dict[str, ModelStats] = field(default_factory=dict)
    spec_keys: dict[str, list[str]] = field(default_factory=dict)
    queued_images: dict[str, int] = field(default_factory=dict)
    queues: dict[str, float] = field(default_factory=dict)
    events: list[EncodedEvent] = field(default_factory=list)
    is_healthy: bool = True
    is_losing_records: bool = False
    is_indexing: bool = False
    is_stopped: bool = False
    cpu_seconds: float = 0.0
