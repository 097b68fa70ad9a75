"""The verb `publish`: sends the source's finished records to a broker or a webhook."""

import hashlib
import secrets
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from .base import ResultBatch, SinkContext, SinkSource, SourceSink
from .publishing import Publisher, Publishers
from .publishing.messages import add_event_ids, with_events
from .publishing.options import PublishOptions, publish_options
from .publishing.spool_files import run_id

_HEAD_BYTES = 2**16


class PublishSink(SourceSink[PublishOptions]):
    """Queues records for publishers. With a full queue, a file waits and a camera drops.

    A live source's events get their ids in the records themselves. A file's get them only in the
    messages, so that equal jobs still write equal results.
    """

    verb, in_fingerprint = "publish", False
    parse = staticmethod(publish_options)

    def __init__(self, source: SinkSource, context: SinkContext) -> None:
        super().__init__(source, context)
        self._name, self._is_live = source.name, source.is_live
        self._service = context.service(Publishers)
        self._publishers: list[Publisher] = []
        self._out = context.config.out
        self._seed: bytes | None = None

    @classmethod
    def prepare(cls, options: PublishOptions, context: SinkContext) -> None:
        publishers = context.service(Publishers)
        publishers.store_events_in(context.config.out)
        publishers.open(options)

    def configure(self, options: Sequence[PublishOptions]) -> None:
        self._publishers = self._service.attach(self._name, options)

    def may_block(self, batch: ResultBatch) -> bool:
        if not self._is_live:
            return True
        return bool(batch.extras) and any(
            publisher.spool and with_events(batch, publisher.options.events)
            for publisher in self._publishers
        )

    def write(self, source: SinkSource, batch: ResultBatch) -> None:
        seed = None
        if batch.extras and self._publishers and with_events(batch, None):
            seed = self._seed = self._seed or _id_seed(source, self._out)
            if self._is_live:
                add_event_ids(batch, seed)
        for publisher in self._publishers:
            publisher.send(batch, wait=not self._is_live, seed=None if self._is_live else seed)


def _id_seed(source: SinkSource, out: Path | None) -> bytes:
    """The same for a file that is read again, but not for another that has taken its name."""
    if out and source.spec.can_reread:
        run = run_id(out)
        with suppress(OSError), source.spec.first_file.open("rb") as file:
            return hashlib.sha256(run + file.read(_HEAD_BYTES)).digest()
    # A camera's frames count from 0 again in every run.
    return secrets.token_bytes(16)
