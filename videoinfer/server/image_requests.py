"""The server's side of inference on clients' images: the limits, and the choice of a shard."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from ..util.options import unknown
from .errors import HttpError
from .images import ImageData, Reply
from .links import PATIENCE_SECONDS, ShardLink
from .service import Service
from .shard import Shard

MAX_WAITING_REQUESTS = 256
MAX_WAITING_BYTES = 1280 * 2**20

Outcome = TypeVar("Outcome")


@dataclass(eq=False)
class ImageRequest:
    """A request that has been admitted, with the model that it is for and the bytes it holds."""

    owner: "ImageRequests"
    link: ShardLink
    name: str
    key: str | None
    size: int = 0

    def reserve(self, size: int) -> None:
        """It now holds so many bytes."""
        if self.owner.bytes - self.size + size > MAX_WAITING_BYTES:
            raise HttpError(
                429, f"requests of at most {MAX_WAITING_BYTES:,} bytes may wait at once"
            )
        self.owner.bytes += size - self.size
        self.size = size

    async def infer(self, images: Sequence[ImageData], reply: Reply[Outcome]) -> Outcome:
        link = self.link
        answer = asyncio.wrap_future(link.call(Shard.infer, self.name, self.key, images, reply))
        while not (await asyncio.wait([answer], timeout=PATIENCE_SECONDS))[0]:
            # Or the requests that it holds would leave no room for other workers' models.
            if not (link.is_healthy or link.is_responsive) and answer.cancel():
                raise HttpError(503, "the model's worker does not answer")
        return answer.result()


class ImageRequests:
    """Admits the requests of all routes that run a model. Only for the event loop.

    Attributes:
        bytes: What those that wait hold together.
    """

    def __init__(self, service: Service) -> None:
        self._service, self.bytes = service, 0
        self._waiting = Counter[ShardLink]()

    def find(self, model: str) -> ImageRequest:
        """On the least busy shard that has it. The second model of a name is `name~2`."""
        links = known = self._service.processes.links
        if self._service.processes.coordinator.deaths:
            # A dead worker's models keep their names.
            down = {own.link for own in self._service.shards.cameras.values() if own.is_down}
            known = sorted({*links, *down}, key=lambda link: link.slot)
        name, number = model, "1"
        if not any(model in link.report.spec_keys for link in known):
            name, _, number = model.rpartition("~")
        having: dict[str, list[ShardLink]] = {}
        for link in known:
            for key in link.report.spec_keys.get(name, ()):
                having.setdefault(key, []).append(link)
        chosen = {str(place): key for place, key in enumerate(having, 1)}.get(number)
        if chosen and (up := [link for link in having[chosen] if link.is_up]):
            link = min(up, key=lambda link: (not link.is_responsive, self._waiting[link]))
            return ImageRequest(self, link, name, chosen if len(having) > 1 else None)
        if chosen or not any(link.is_up for link in links):
            raise HttpError(503, "the model's worker has died, and is being replaced")
        names = dict.fromkeys(name for link in links for name in link.report.spec_keys)
        raise HttpError(404, unknown("model", model[:200], names))

    @contextmanager
    def admit(self, model: str) -> Iterator[ImageRequest]:
        request = self.find(model)
        if self._waiting.total() >= MAX_WAITING_REQUESTS:
            raise HttpError(429, f"at most {MAX_WAITING_REQUESTS} requests may wait at once")
        self._waiting[request.link] += 1
        try:
            yield request
        finally:
            self.bytes -= request.size
            self._waiting -= Counter([request.link])
