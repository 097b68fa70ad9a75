"""What a camera takes along to a new URL, or to the replacement of its worker."""

from msgspec.structs import replace

from ..runtime.live_source import LiveSource
from ..sinks.history import IDS_SKIPPED_AFTER_CRASH, CameraHistory
from ..sinks.jsonl import JsonlSink
from ..stats import OUTCOMES
from .reports import CameraReport


def history_of(name: str, last: CameraReport | None, jsonl: JsonlSink | None) -> CameraHistory:
    """From the folder if there is one, and from its last report if it has run before."""
    if jsonl:
        history = jsonl.cameras.load_history(name)
        if last:
            # No record tells of these, and a counter must not fall.
            own = history.report
            for field in ("skipped", "dropped", "reconnects"):
                setattr(own, field, max(getattr(own, field), getattr(last.stats, field)))
            own.frames = sum(getattr(own, outcome) for outcome in OUTCOMES)
        return history
    if not (last and last.history):
        return CameraHistory()
    stats = replace(last.stats, frames=sum(getattr(last.stats, name) for name in OUTCOMES))
    next_id = last.history.next_id + IDS_SKIPPED_AFTER_CRASH
    return replace(last.history, next_id=next_id, report=stats)


def carry_over(last: CameraReport, camera: LiveSource) -> None:
    """What no history has: its latencies, and that a reload which fails may be rolled back."""
    camera.good_revision = max(camera.good_revision, last.good_revision)
    latencies, worst = camera.latencies, (last.stats.latency_seconds or {}).get("max", 0)
    for bucket, frames in enumerate(last.latency_counts):
        latencies.counts[bucket] += frames
    latencies.total_seconds += last.latency_seconds
    latencies.worst_seconds = max(latencies.worst_seconds, worst)
