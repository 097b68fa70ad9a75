"""The publishers of a pipeline: opening, retiring and closing them, and who has which spool."""

import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path

from ...stats import PublisherStats
from ...util.threads import start_thread
from .options import PublishOptions
from .publisher import Publisher
from .spool_files import SpoolFolder, folders_in, messages_in, spool_root

log = logging.getLogger(__name__)

_MAX_RETIRED = 100
# How often spools are synced, and searched for the events of a worker that has died.
_SPOOL_SECONDS = 1.0
# By this time after the start, all workers have the stored events that are theirs.
_REPORT_SECONDS = 30.0
_MAX_SUGGESTED = 3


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
        self._files: dict[str, Collection[PublishOptions]] = {}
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

    def attach(self, source: str, options: Collection[PublishOptions]) -> list[Publisher]:
        """The source has these publishers from now on. Its events that wait will go first."""
        self._claim({source: options}, are_running=True)
        return list(map(self.get, dict.fromkeys(options)))

    def expect_file(self, source: str, options: Collection[PublishOptions]) -> None:
        """A file of the job. If it is finished it never attaches, but its events may still wait."""
        if options:
            self._files[source] = options

    def _claim(self, sources: Mapping[str, Collection[PublishOptions]], are_running: bool) -> None:
        """See Note [Whose events]."""
        claims: dict[PublishOptions, dict[str, bool]] = {}
        for source, options in sources.items() if self._out else ():
            alike = Counter(self.get(own).destination for own in set(options))
            for own in options:
                claims.setdefault(own, {})[source] = alike[self.get(own).destination] == 1
        for own, claimed in claims.items():
            self.get(own).outbox.claim(claimed, are_running=are_running)

    def _maintain_spools(self) -> None:
        report_at = time.monotonic() + _REPORT_SECONDS
        while not self._closed.wait(_SPOOL_SECONDS):
            for publisher in self._all():
                self._maintain(publisher)
            if time.monotonic() > report_at:
                report_at = time.monotonic() + _REPORT_SECONDS
                self._report_stranded()

    def _maintain(self, publisher: Publisher) -> None:
        outbox = publisher.outbox
        if not publisher.retired:
            outbox.take_over()
        # Its successor, which trusts the certificate, may be in another worker.
        outbox.sweep(release=publisher.retired and outbox.status.is_refused)
        if publisher.spool:
            publisher.spool.sync(self._closed.is_set)

    def _report_stranded(self) -> None:
        """Tell of stored events for which the graph has no publisher, and how to send them."""
        if not self._out:
            return
        in_use, failing = {}, set[Path]()
        for publisher in self._all():
            if publisher.spool and not publisher.retired:
                in_use[publisher.spool.path] = publisher.name
            elif publisher.spool and not publisher.outbox.status.connected:
                failing.update(publisher.spool.folders)
        for path, owner in folders_in(spool_root(self._out), "*"):
            if path.parent in in_use or path in self._reported:
                continue
            with suppress(OSError):
                # Cameras that have ended leave no publisher in use, and nothing to suggest.
                if not (in_use and path in failing):
                    # This fails if another worker has it.
                    SpoolFolder(path).release()
                if count := len(messages_in(path)):
                    advice = "To discard them, delete that folder."
                    for target, name in list(in_use.items())[:_MAX_SUGGESTED]:
                        target.mkdir(exist_ok=True)
                        advice += f" To send them to {name}, move it into {target}/"
                    text = "%d events for %s wait in %s, and no source has that publisher. %s"
                    log.warning(text, count, owner.publisher, path, advice)
                    self._reported.add(path)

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
                if not interrupts:
                    self._claim(self._files, are_running=False)
                    for publisher in self._all():
                        if not (publisher.retired or publisher.outbox.status.is_refused):
                            publisher.outbox.take_over()
            while True:
                stored = self._stored()
                self._flush(flush_seconds, lambda: self._interrupts > interrupts)
                if self._interrupts or not 0 < self._stored() < stored:
                    break
            if was_open and not self._interrupts:
                self._report_stranded()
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
