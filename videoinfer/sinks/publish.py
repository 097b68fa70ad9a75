"""The verb `publish`: sends the source's finished records to a broker."""

from collections.abc import Sequence

from .base import ResultBatch, SinkContext, SinkSource, SourceSink
from .publishing import Publishers
from .publishing.options import PublishOptions, publish_options


class PublishSink(SourceSink[PublishOptions]):
    """Queues records for publishers. With a full queue, a file waits and a camera drops."""

    verb, in_fingerprint = "publish", False
    parse = staticmethod(publish_options)

    def __init__(self, source: SinkSource, context: SinkContext) -> None:
        super().__init__(source, context)
        self._is_live = source.is_live

    @classmethod
    def prepare(cls, options: PublishOptions, context: SinkContext) -> None:
        context.service(Publishers).open(options)

    def configure(self, options: Sequence[PublishOptions]) -> None:
        self._publishers = list(map(self.context.service(Publishers).get, dict.fromkeys(options)))

    def may_block(self, batch: ResultBatch) -> bool:
        return not self._is_live

    def write(self, source: SinkSource, batch: ResultBatch) -> None:
        for publisher in self._publishers:
            publisher.send(batch, wait=self.may_block(batch))
