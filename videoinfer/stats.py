"""A run's statistics, which merge themselves. `to_dict` gives the form of summary.json."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Annotated, Any, ClassVar, Literal, Self

import msgspec
from msgspec.structs import replace

SUMMARY_FORMAT = 1
OUTCOMES = "processed", "skipped", "dropped", "failed"
STOPPED = "the run was stopped before its end"

Status = Literal["waiting", "running", "ok", "partial", "failed"]
# Bounded, so that any that is read from a file can be shown as a date.
Seconds = Annotated[float, msgspec.Meta(ge=-1e9, le=1e11)]


class Stats(msgspec.Struct, kw_only=True):
    """Statistics whose numbers add up, also inside tables, unless they are named in `GAUGES`."""

    GAUGES: ClassVar[tuple[str, ...]] = ()

    def merge(self, later: Self) -> Self:
        """Both together. Whatever does not add up is the later one's."""
        names = (name for name in self.__struct_fields__ if name not in self.GAUGES)
        return replace(later, **{n: _merged(getattr(self, n), getattr(later, n)) for n in names})


def _merged(earlier: Any, later: Any) -> Any:
    if isinstance(earlier, Stats):
        return earlier.merge(later)
    if isinstance(earlier, dict):
        both = earlier.keys() & later.keys()
        return earlier | later | {key: _merged(earlier[key], later[key]) for key in both}
    return round(earlier + later, 3) if type(earlier) in (int, float) else later


def _listed(*lists: str) -> str:
    return ", ".join(sorted({word for words in lists for word in words.split(", ")}))


class Drawing(
    msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True
):
    """A line or a zone on a source's picture. Its points are fractions of the frame."""

    kind: Literal["line", "zone"]
    name: str
    points: tuple[tuple[float, float], ...]
    linger_seconds: float | None = None


class VideoStats(Stats, kw_only=True):
    """Of one annotated video. `target` is its path below the output folder, or its URL."""

    target: str = ""
    frames: int = 0
    dropped: int = 0
    encoder: str | None = None
    software_reason: str | None = None
    message: str | None = None
    pixelated: bool | None = None


class Discontinuity(msgspec.Struct, frozen=True, kw_only=True):
    """A gap or an overlap before a joined file.

    Attributes:
        time: At which the video before it ends.
        seconds: None for a gap of unknown length.
    """

    file: str
    time: float
    seconds: float | None


class JoinStats(msgspec.Struct, frozen=True, kw_only=True):
    """Of the joined files that have been reached. The lists have only the first few."""

    files: int = 0
    unreadable: int = 0
    gap_count: int = 0
    gap_seconds: float = 0.0
    overlap_count: int = 0
    overlap_seconds: float = 0.0
    gaps: list[Discontinuity] = []
    overlaps: list[Discontinuity] = []


class SourceStats(Stats, kw_only=True):
    """What became of a source. Once it has ended, `frames` is the sum of the `OUTCOMES`.

    Attributes:
        finished: It was read to its end, so that another try would give no more.
        still: Those among the `skipped` that only `motion` nodes left out.
        unwritten: Frames whose records a server's full disk had no room for.
        geometry: Where its graph's lines and zones lie.
        detector_intervals: For each model whose objects were not sought in every record, the
            frames between its runs. 0 if `motion` or a track decides when it runs.
        sinks: By its verb, the counters of any sink that has no field here.
        state: None for a file.
    """

    FILE_FIELDS: ClassVar = "further_tracks", "resumed_from", "decoders", "sequential_reason"
    LIVE_FIELDS: ClassVar = (
        "url",
        "state",
        "reconnects",
        "unwritten",
        "processed_per_second",
        "latency_seconds",
    )
    # The totals of lines and zones go on from those of earlier runs by themselves.
    GAUGES = (
        *FILE_FIELDS,
        "lines",
        "zones",
        "detector_intervals",
        "processed_per_second",
        "latency_seconds",
    )

    status: Status = "waiting"
    message: str | None = None
    finished: bool = False
    decoder: str | None = None
    software_reason: str | None = None
    frames: int = 0
    processed: int = 0
    skipped: int = 0
    dropped: int = 0
    failed: int = 0
    crops_skipped: int = 0
    at_max_objects: int = 0
    still: int = 0
    lines: dict[str, dict[str, int | float]] = {}
    zones: dict[str, dict[str, int | float]] = {}
    geometry: list[Drawing] = []
    detector_intervals: dict[str, int] = {}
    videos: list[VideoStats] = []
    sinks: dict[str, dict[str, int | float]] = {}

    further_tracks: list[int] = []
    resumed_from: int = 0
    decoders: int = 0
    sequential_reason: str | None = None
    joined: JoinStats | None = None

    url: str | None = None
    state: str | None = None
    reconnects: int = 0
    unwritten: int = 0
    processed_per_second: float = 0.0
    latency_seconds: dict[str, float] | None = None

    def cut_short(self, message: str, status: Status = "partial") -> Self:
        return replace(self, status=status, message=message, finished=False)

    def to_dict(self) -> dict[str, Any]:
        others = self.LIVE_FIELDS if self.state is None else self.FILE_FIELDS
        absent = others if self.joined else (*others, "joined")
        fields = msgspec.to_builtins(self).items()
        return {
            name: value for name, value in fields if name not in absent and value not in ([], {})
        }


class ModelStats(Stats, kw_only=True):
    """What a model is, and how much work it has done.

    Attributes:
        labels: By class id, of a model that finds objects. Records name only those that occur.
    """

    GAUGES = ("batch_size",)

    name: str = ""
    file: str = ""
    task: str | None = None
    head: str | None = None
    labels: tuple[str, ...] = ()
    fingerprint: str = ""
    device: str = ""
    engine: str = ""
    precision: str | None = None
    batch_size: int = 0
    batches: int = 0
    batch_seconds: Seconds = 0.0
    images: int = 0
    input_sizes: list[str] = []

    def merge(self, later: Self) -> Self:
        return replace(
            super().merge(later),
            device=_listed(self.device, later.device),
            engine=_listed(self.engine, later.engine),
            input_sizes=list(dict.fromkeys(self.input_sizes + later.input_sizes)),
        )


def by_distinct_name(models: Iterable[ModelStats]) -> dict[str, ModelStats]:
    """The second of a name is `name~2`, and so on."""
    named, uses = {}, Counter[str]()
    for model in models:
        uses[name := model.name] += 1
        named[name if uses[name] == 1 else f"{name}~{uses[name]}"] = model
    return named


def merged_models(parts: Iterable[dict[str, ModelStats]]) -> dict[str, ModelStats]:
    """Of workers, which may meet models in different orders, and so number them differently."""
    models: dict[tuple[str, str, int], ModelStats] = {}
    for part in parts:
        seen = Counter[tuple[str, str]]()
        for model in part.values():
            seen[kind := (model.name, model.fingerprint)] += 1
            key = *kind, seen[kind]
            models[key] = models[key].merge(model) if key in models else model
    return by_distinct_name(models.values())


class PublisherStats(Stats, kw_only=True):
    """Of one publisher's messages: sent = delivered + dropped + errors + queued.

    Attributes:
        refused: The broker does not take the URL, login or certificate.
        stored: Those among the `queued` that wait on disk, and so outlast the process.
    """

    connected: bool = False
    refused: bool = False
    sent: int = 0
    delivered: int = 0
    dropped: int = 0
    errors: int = 0
    queued: int = 0
    stored: int = 0
    connection_failures: int = 0
    last_error: str | None = None

    def merge(self, later: Self) -> Self:
        last_error, refused = later.last_error or self.last_error, self.refused or later.refused
        return replace(super().merge(later), last_error=last_error, refused=refused)


class RunSummary(Stats, kw_only=True):
    """A whole run. Every field but `sources` has a default, since older folders lack some."""

    GAUGES = "format", "device", "models", "latency_seconds", "sources"

    format: int = SUMMARY_FORMAT
    device: dict[str, str] = {}
    models: dict[str, ModelStats] = {}
    startup_seconds: Seconds = 0.0
    seconds: Seconds = 0.0
    processed: int = 0
    processed_per_second: float = 0.0
    limited_by: str | None = None
    stage_seconds: dict[str, Seconds] = {}
    latency_seconds: dict[str, float] | None = None
    copies: dict[str, Any] = {}
    publishers: dict[str, PublisherStats] = {}
    workers: dict[str, int] = {}
    passed_over: dict[str, Any] | None = None
    timezone: str | None = None
    sources: dict[str, SourceStats]

    def timed(self, startup_seconds: float, seconds: float, processed: int) -> Self:
        return replace(
            self,
            startup_seconds=round(startup_seconds, 3),
            seconds=round(seconds, 3),
            processed=processed,
            processed_per_second=round(processed / seconds, 1) if seconds else 0.0,
        )

    def after_death(self) -> Self:
        """Of a worker's last report. Whoever takes over its stored events counts them anew."""
        publishers = {
            name: replace(
                own,
                sent=own.sent - own.stored,
                dropped=own.dropped + own.queued - own.stored,
                queued=0,
                stored=0,
                refused=False,
            )
            for name, own in self.publishers.items()
        }
        return replace(self, publishers=publishers)

    @classmethod
    def of_workers(cls, parts: Sequence[Self]) -> Self:
        """All but the sources and the times, which only the coordinator knows."""
        whole, limits = reduce(cls.merge, parts, cls(sources={})), Counter[str]()
        for part in parts:
            limits.update({part.limited_by: part.processed} if part.limited_by else {})
        whole.models, whole.sources = merged_models(part.models for part in parts), {}
        whole.device = {k: _listed(*(p.device[k] for p in parts)) for k in ("name", "description")}
        # The run has kept up only if every worker has.
        whole.limited_by = max(limits, key=lambda s: (s != "sources", limits[s]), default=None)
        # The worst worker's, so that they err on the high side as percentiles do already.
        if figures := [part.latency_seconds for part in parts if part.latency_seconds]:
            whole.latency_seconds = {key: max(own[key] for own in figures) for key in figures[0]}
        return whole

    def to_dict(self) -> dict[str, Any]:
        fields: dict[str, Any] = msgspec.to_builtins(replace(self, sources={}))
        for name in ("publishers", "workers", "passed_over", "timezone"):
            if not fields[name]:
                del fields[name]
        return fields | {"sources": {name: own.to_dict() for name, own in self.sources.items()}}
