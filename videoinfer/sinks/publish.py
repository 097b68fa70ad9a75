"""The verb `publish`: sends the source's finished records to a broker or a webhook."""

import secrets
from collections.abc import Sequence

from .base import ResultBatch, SinkContext, SinkSource, SourceSink
from .publishing import Publisher, Publishers
from .publishing.messages import add_event_ids, with_events
from .publishing.options import PublishOptions, publish_options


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
        # A camera's frames count from 0 again in every run.
        self._live_run = secrets.token_bytes(16)

    @classmethod
    def prepare(cls, options: PublishOptions, context: SinkContext) -> None:
        publishers = context.service(Publishers)
        publishers.store_events_in(context.config.out)
        publishers.open(options)

    def configure(self, options: Sequence[PublishOptions]) -> None:
        had = self._publishers
        self._publishers = list(map(self._service.get, dict.fromkeys(options)))
        for publisher in self._publishers:
            if publisher not in had:
                self._service.attach(publisher, self._name)

    def may_block(self, batch: ResultBatch) -> bool:
        if not self._is_live:
            return True
        return bool(batch.extras) and any(
            publisher.spool and with_events(batch, publisher.options.events)
            for publisher in self._publishers
        )

    def write(self, source: SinkSource, batch: ResultBatch) -> None:
        run = None
        if batch.extras and self._publishers and with_events(batch, None):
            if self._is_live:
                add_event_ids(batch, self._live_run)
            else:
                run = self._service.run_id()
        for publisher in self._publishers:
            publisher.send(batch, wait=not self._is_live, run=run)
