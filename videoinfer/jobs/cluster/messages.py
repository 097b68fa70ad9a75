"""What a coordinator and a worker say to each other.

The coordinator always has one call to `Worker.exchange` under way, which takes commands and returns
events. So a launcher needs to offer nothing but that call, and word of a death.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from msgspec import Struct, field

from ... import errors

if TYPE_CHECKING:
    from ...config import RunConfig
    from ...graph.builder import Graph
    from ...sinks.base import ResultBatch
    from ...sinks.checkpoint import Checkpoint
    from ...sources.spec import FileSignature, SourceSpec
    from ...stats import RunSummary, SourceStats
    from ..checkpoint_store import SourceEntry
    from ..index_plan import IndexUse


class Command(Struct):
    """From the coordinator to a worker."""


class Event(Struct):
    """From a worker to the coordinator."""


class Open(Command):
    """Read the graph and import the libraries, but leave the GPU alone.

    Attributes:
        folder: What the config's paths are relative to.
        writes: Write results into the config's folder. Otherwise they are sent back.
        measures: Tell how much of the GPU's memory is free, which takes a context there.
        opens_early: Open decoders as the first models load, and leave the engine's import to those.
    """

    make_graph: Callable[[], Graph]
    config: RunConfig
    folder: Path
    writes: bool
    measures: bool = False
    opens_early: bool = False


class Describe(Command):
    """Load the models of these sources. See `GraphsOf`.

    Attributes:
        model_names: By file, what other workers call them.
        cameras: How many its GPU will have, over all of its workers.
        has_files: Whether the job has any.
    """

    sources: Sequence[SourceSpec]
    strictly: bool
    model_names: dict[str, str]
    cameras: int
    has_files: bool


class Take(Command):
    """Start these sources. Each entry says where its source goes on, and has its fingerprint.

    A further track's may have none yet, and gets the worker's.
    """

    sources: list[SourceSpec]
    entries: list[SourceEntry]


class Stored(Command):
    """The entries of the last `Store` are in the ledger."""


class DecoderDemand(Command):
    """How many sources are queued, or are read by other workers on the same GPU."""

    count: int


class Finish(Command):
    """End once all sources have, or at once."""

    at_once: bool


class Opened(Event):
    """The answer to `Open`."""

    free_bytes: int | None = None


class Described(Event):
    """The answer to `Describe`: the fingerprints of the graphs, and what the worker can take.

    Attributes:
        places: How many files it reads at once.
        fitting: How many such workers its GPU has memory for.
        models: How many it has loaded so far.
        index_uses: As in `JobPipeline`.
    """

    graphs: list[str]
    places: int
    fitting: int | None
    publishes: bool
    models: int
    model_names: dict[str, str] = field(default_factory=dict)
    index_uses: dict[str, IndexUse] = field(default_factory=dict)


class Refused(Event):
    """The error in place of `Opened` or `Described`."""

    error: Exception


class LogRecord(Event):
    """A line of the worker's log."""

    level: int
    message: str


class Store(Event):
    """Put these entries into the ledger, and answer `Stored`."""

    entries: list[SourceEntry]


class Results(Event):
    """Results that are sent back, and not written."""

    name: str
    batch: ResultBatch


class Progress(Event):
    """From where a file whose results are sent back can go on."""

    name: str
    checkpoint: Checkpoint
    signature: FileSignature | None


class Ended(Event):
    """A source has ended. With `awaits_store`, it is not done until its finished entry has come."""

    name: str
    stats: SourceStats
    labels: dict[str, int]
    awaits_store: bool = False


class WorkerStatus(Event):
    """How far the worker has come, twice a second.

    Attributes:
        summary: The worker's own, with the sources that it is still at.
        shares: How much of each of those files is done.
    """

    summary: RunSummary
    shares: dict[str, float] = field(default_factory=dict)
    labels: dict[str, dict[str, int]] = field(default_factory=dict)


class Done(Event):
    """The worker's last event."""

    error: Exception | None


class Death(Struct):
    """In place of an answer: the worker has died."""

    cause: str


class Launcher(Protocol):
    """Where workers run. Each has a numbered slot, which outlasts its death.

    Attributes:
        devices: For each slot.
        cores: For each worker.
    """

    devices: list[str]
    cores: int

    def start(self, slot: int) -> None:
        """Also after a death. The worker answers, with no events, once it can take commands."""

    def send(self, slot: int, commands: list[Command]) -> None:
        """Only after an answer."""

    def receive(self, timeout_seconds: float) -> list[tuple[int, list[Event] | Death]]: ...

    def dismiss(self, slot: int, *, is_done: bool = False) -> None:
        """No more is heard of it. It is killed, or after its `Done` ends as a program does."""

    def close(self) -> None:
        """Dismiss all, and wait until they have gone."""


def portable(error: BaseException) -> Exception:
    """An error that another process can unpickle and raise."""
    for kind in type(error).__mro__:
        if kind is MemoryError or kind.__module__ == errors.__name__:
            return kind(str(error))  # type: ignore[no-any-return]
    return RuntimeError(f"in a worker:\n{''.join(traceback.format_exception(error))}")
