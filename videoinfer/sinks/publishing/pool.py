"""The publishers of a pipeline: opening, retiring and closing them, and who has which spool."""

import logging
import math
import secrets
import threading
import time
from collections.abc import Callable, Collection
from pathlib import Path

from ...stats import PublisherStats
from ...util.threads import start_thread
from .options import PublishOptions
from .publisher import Publisher
from .spool_files import run_id, unclaimed

log = logging.getLogger(__name__)

_MAX_RETIRED = 100
# How often spools are synced, and searched for the events of a worker that has died.
_SPOOL_SECONDS = 1.0
# By this time after the start, all workers have claimed the stored events that are plainly theirs.
_CLAIM_SECONDS = 30.0


class Publishers:
    """All the publishers of one pipeline. Thread-safe. Nothing starts until the first `open`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # The last retired ones stay, without thread or connection, for their counts.
        self._publishers: dict[PublishOptions, Publisher] = {}
        self._interrupts = 0
        self._closed = threading.Event()
        self._out: Path | None = None
        self._spool_thread: threading.Thread | None = None
        self._run: bytes | None = None
        self._reported: set[Path] = set()

    def store_events_in(self, out: Path | None) -> None:
        """An output folder, for the publishers that are opened from now on."""
        self._out = out

    def open(self, options: PublishOptions) -> Publisher:
        """The one for these options, which connects in the background. Raises SettingsError."""
        with self._lock:
            if is_new := options not in self._publishers:
                self._publishers[options] = Publisher(
                    options, lambda: self._interrupts > 0, self._out
                )
            publisher = self._publishers[options]
            publisher.retired = False
            if self._closed.is_set():
                publisher.stop()
            elif self._out and not self._spool_thread:
                self._spool_thread = start_thread("spools", self._maintain_spools)
            publisher.outbox.open()
        if is_new:
            publisher.outbox.take_over()
        return publisher

    def attach(self, publisher: Publisher, source: str) -> None:
        """A source starts to use it. Whatever earlier events of that source wait will go first."""
        if not publisher.spool:
            return
        publisher.spool.expect(source)
        for old in () if publisher.retired else self._alike(publisher):
            if old.retired and old.spool and old.spool.has_had(source):
                publisher.spool.senders |= old.spool.senders
                old.outbox.hand_over()
        self._take_over_the_rest(publisher, source)

    def run_id(self) -> bytes:
        """What the ids of files' events are made from. A job that resumes has the same."""
        # Threads that come together find the same one in the folder.
        run = self._run or (run_id(self._out) if self._out else secrets.token_bytes(16))
        with self._lock:
            self._run = self._run or run
            return self._run

    def _alike(self, publisher: Publisher) -> list[Publisher]:
        return [other for other in self._all() if other.destination == publisher.destination]

    def _take_over_the_rest(self, publisher: Publisher, source: str | None = None) -> None:
        """Stored events from before a login was changed. See Note [Whose events].

        Where several publishers have its destination, it takes only those of its own source.
        """
        in_use = [other for other in self._alike(publisher) if not other.retired]
        if publisher in in_use:
            for other in in_use:
                other.outbox.take_over()
            if len(in_use) == 1 or source:
                publisher.outbox.take_over(any_login=True, source=source if in_use[1:] else None)

    def _maintain_spools(self) -> None:
        claimed_at = time.monotonic() + _CLAIM_SECONDS
        while not self._closed.wait(_SPOOL_SECONDS):
            for publisher in self._all():
                if publisher.spool:
                    publisher.spool.sync(self._closed.is_set)
                if not publisher.retired:
                    publisher.outbox.take_over()
                elif publisher.outbox.stored and publisher.outbox.status.is_refused:
                    # Its successor, with a better login, may be in another worker.
                    publisher.outbox.hand_over()
                    self._report_unclaimed()
            if time.monotonic() > claimed_at:
                claimed_at = math.inf
                for publisher in self._all():
                    self._take_over_the_rest(publisher)
                self._report_unclaimed()

    def _report_unclaimed(self) -> None:
        for path, name, count in unclaimed(self._out) if self._out else ():
            if path not in self._reported:
                self._reported.add(path)
                log.warning("%d events wait in %s until a graph publishes to %s", count, path, name)

    def get(self, options: PublishOptions) -> Publisher:
        """As `open`, but one that has been retired stays so."""
        return self._publishers.get(options) or self.open(options)

    def retain(self, wanted: Collection[Publisher]) -> None:
        """Let the others deliver what they have and disconnect, in the background.

        Records that are still on their way to one of them are delivered all the same.
        """
        with self._lock:
            for publisher in self._publishers.values():
                if publisher not in wanted:
                    publisher.retired = True
            retired = [key for key, item in self._publishers.items() if item.retired]
            for key in retired[:-_MAX_RETIRED]:
                if self._publishers[key].is_idle:
                    del self._publishers[key]

    def interrupt(self) -> None:
        """From now on no `send` or `flush` waits. Takes no lock, so a signal handler may call it.

        A `close` that is under way stops flushing; a later one still has its `flush_seconds`.
        """
        self._interrupts += 1

    def flush(self, timeout_seconds: float | None) -> bool:
        """Whether all that was sent before this call has left the queues, in the time given.

        What a broker refused, and what was dropped of live sources, shows only in `stats`. Once a
        message sent with `wait` has been dropped, by `interrupt` or `close`, this is always False.
        """
        return self._flush(timeout_seconds, lambda: self._interrupts > 0)

    def close(self, flush_seconds: float) -> None:
        """Flush, count what is left in memory as dropped, and join the threads.

        Unless it was interrupted, it goes on for as long as stored events are being delivered.
        """
        with self._lock:
            was_open = not self._closed.is_set()
            self._closed.set()
        interrupts = self._interrupts
        try:
            if self._spool_thread and was_open:
                self._spool_thread.join()
                # A job whose files are all finished has no source to attach.
                for publisher in () if interrupts else self._all():
                    self._take_over_the_rest(publisher)
            while True:
                stored = self._stored()
                self._flush(flush_seconds, lambda: self._interrupts > interrupts)
                if self._interrupts or not 0 < self._stored() < stored:
                    break
            if was_open and not self._interrupts:
                self._report_unclaimed()
        finally:
            for publisher in self._all():
                publisher.stop()
            stopped_at = time.monotonic()
            for publisher in self._all():
                publisher.join(stopped_at + publisher.transport.stop_seconds - time.monotonic())

    def stats(self) -> dict[str, PublisherStats]:
        """By URL without its login."""
        stats: dict[str, PublisherStats] = {}
        for publisher in self._all():
            # Two may differ only in their logins.
            name, count = publisher.name, 1
            while name in stats:
                count += 1
                name = f"{publisher.name}~{count}"
            stats[name] = publisher.outbox.stats()
        return stats

    def _stored(self) -> int:
        return sum(publisher.outbox.stored for publisher in self._all())

    def _all(self) -> list[Publisher]:
        with self._lock:
            return list(self._publishers.values())

    def _flush(self, timeout_seconds: float | None, interrupted: Callable[[], bool]) -> bool:
        deadline = time.monotonic() + (math.inf if timeout_seconds is None else timeout_seconds)

        def give_up() -> bool:
            return interrupted() or time.monotonic() >= deadline

        marks = [(publisher.outbox, publisher.outbox.numbered) for publisher in self._all()]
        flushed = [outbox.flush(count, give_up) for outbox, count in marks]
        return all(flushed)
