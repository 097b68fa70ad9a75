"""A camera as the server knows it, whichever shard runs it."""

from dataclasses import dataclass

from msgspec.structs import replace

from ..models.settings import ModelSpec
from ..sources.spec import SourceSpec
from ..stats import SourceStats
from ..util.urls import redact
from .links import ShardLink
from .reports import CameraReport
from .snapshots import SnapshotJpeg


@dataclass(eq=False)
class PlacedCamera:
    """A camera and its shard. It is down from when that dies until its replacement takes it.

    Attributes:
        earlier: Its last report from before its present shard, which may count records that were
            lost with the worker.
        shot: The last that has passed through the server, which outlasts its worker.
        refusal: Why the replacement has not taken it, and when it is tried again.
    """

    source: SourceSpec
    models: list[ModelSpec]
    link: ShardLink
    earlier: CameraReport
    shot: SnapshotJpeg | None = None
    refusal: tuple[str, float] | None = None

    @property
    def report(self) -> CameraReport:
        return self.link.report.cameras.get(self.source.name, self.earlier)

    @property
    def has_ended(self) -> bool:
        return self.report.stats.state == "ended"

    @property
    def is_down(self) -> bool:
        return self.link.cause is not None and not self.has_ended

    def stats(self) -> SourceStats:
        stats = self.report.stats
        if not self.is_down:
            return stats
        state, cause = "reconnecting", f"its worker died ({self.link.cause}), and is being replaced"
        if refusal := self.refusal:
            state, cause = "held", refusal[0]
        message, url = f"{self.source.name}: {cause}", redact(str(self.source.location))
        return replace(stats, state=state, message=message, url=url, processed_per_second=0.0)

    def changed(self, source: SourceSpec, models: list[ModelSpec]) -> "PlacedCamera":
        """Without its shot, which may show what is now pixelated, and with lines that may reset."""
        earlier = self.earlier if self.link.cause else replace(self.report, good_revision=-1)
        return PlacedCamera(source, models, self.link, earlier)


def first_report(source: SourceSpec) -> CameraReport:
    """Until its shard has made one."""
    url = redact(str(source.location))
    return CameraReport(SourceStats(status="running", state="connecting", url=url))
