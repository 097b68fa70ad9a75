"""What a coordinator and a worker say to each other.

The coordinator always has one call to `Worker.exchange` under way, which takes orders and returns
news. So a host needs to offer nothing but that call, and word of a death.
"""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from ... import errors
from ...runtime.checkpoint import Checkpoint
from ...sinks.base import ResultBatch
from ...sources.signature import FileSignature
from ...sources.spec import SourceSpec
from ..brief import Brief
from ..checkpoint_store import SourceEntry


@dataclass
class Open:
    """Read the graph and import the libraries, but leave the GPU alone.

    Attributes:
        folder: What the brief's paths are relative to.
        writes: Write results into the brief's folder. Otherwise they are sent back.
    """

    brief: Brief
    device: str
    cores: int
    folder: Path
    writes: bool


@dataclass
class Describe:
    """Load the models of these sources. See `GraphsOf`.

    Attributes:
        model_names: By file, what other workers call them.
    """

    sources: Sequence[SourceSpec]
    strictly: bool = True
    model_names: dict[str, str] = field(default_factory=dict)


@dataclass
class Take:
    """Each entry holds the fingerprint that its source must have, and where a file goes on.

    A further track's may have none yet, and gets the worker's.
    """

    sources: list[SourceSpec]
    entries: list[SourceEntry]


@dataclass
class Stored:
    """The entries of the last `Store` are in the ledger."""


@dataclass
class DecoderDemand:
    """How many sources are queued, or are read by other workers on the same GPU."""

    count: int


@dataclass
class Finish:
    at_once: bool


Command = Open | Describe | Take | DecoderDemand | Stored | Finish


@dataclass
class Opened:
    pass


@dataclass
class Described:
    """
    Attributes:
        places: How many files it reads at once.
        fitting: How many such workers its GPU has memory for.
        models: How many it has loaded so far.
    """

    graphs: Sequence[str | None]
    places: int
    fitting: int | None
    publishes: bool
    models: int
    model_names: dict[str, str] = field(default_factory=dict)


@dataclass
class Refused:
    """In place of `Opened` or `Described`."""

    error: Exception


@dataclass
class LogRecord:
    level: int
    message: str


@dataclass
class Store:
    entries: list[SourceEntry]


@dataclass
class Results:
    name: str
    records: ResultBatch
    start: tuple[Checkpoint, FileSignature] | None


@dataclass
class Ended:
    """With `awaits_store`, the source is not done until its finished entry has come."""

    name: str
    report: dict[str, Any]
    labels: dict[str, int]
    awaits_store: bool = False


@dataclass
class Status:
    """
    Attributes:
        summary: The worker's own, with the sources that it is still at.
        shares: How much of each of those files is done.
    """

    summary: dict[str, Any]
    shares: dict[str, float] = field(default_factory=dict)
    labels: dict[str, dict[str, int]] = field(default_factory=dict)


@dataclass
class Done:
    error: Exception | None


Event = Opened | Described | Refused | LogRecord | Store | Results | Ended | Status | Done


@dataclass
class Death:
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
        """Also after a death. The worker answers, with no news, once it can take orders."""

    def send(self, slot: int, orders: list[Command]) -> None:
        """Only after an answer."""

    def receive(self, timeout_seconds: float) -> list[tuple[int, list[Event] | Death]]: ...

    def dismiss(self, slot: int) -> None:
        """No more is heard of it. It ends at once, or after `Done` as a program does."""

    def close(self) -> None:
        """Dismiss all, and wait until they have gone."""


def portable(error: BaseException) -> Exception:
    """An error that another process can unpickle and raise."""
    for kind in type(error).__mro__:
        if kind is MemoryError or kind.__module__ == errors.__name__:
            return kind(str(error))  # type: ignore[no-any-return]
    return RuntimeError(f"in a worker:\n{''.join(traceback.format_exception(error))}")
