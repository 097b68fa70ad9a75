"""What a shard tells of itself. The routes and metrics are made from these."""

from msgspec import Struct, field

from ..jobs.cluster.messages import Event
from ..sinks.history import CameraHistory
from ..stats import ModelStats, RunSummary, SourceStats
from .feed import EncodedEvent


class CameraReport(Struct):
    """A camera's state.

    Attributes:
        latency_counts: For each of `LATENCY_BOUNDS`, and for the rest.
        history: Its ids and totals, if no folder has them.
        good_revision: See `LiveSource`.
    """

    stats: SourceStats
    queued: int = 0
    latency_counts: list[int] = []
    latency_seconds: float = 0.0
    history: CameraHistory | None = None
    good_revision: int = -1


class ShardReport(Event):
    """A shard's state.

    Attributes:
        number: Later ones have higher numbers, though they may arrive first.
        models: Those of the present graph. The summary also has the earlier ones.
        queues: By their metrics' names.
        events: The latest of those since its last report.
        is_stopped: Its pipeline was stopping, which makes all of its cameras `ended`.
    """

    summary: RunSummary
    number: int = 0
    cameras: dict[str, CameraReport] = field(default_factory=dict)
    models: dict[str, ModelStats] = field(default_factory=dict)
    queued_images: dict[str, int] = field(default_factory=dict)
    queues: dict[str, float] = field(default_factory=dict)
    events: list[EncodedEvent] = field(default_factory=list)
    is_healthy: bool = True
    is_stopped: bool = False
    cpu_seconds: float = 0.0
