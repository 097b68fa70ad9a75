"""The server's side of inference on clients' images: the limits, and the choice of a shard."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from ..util.options import unknown
from .errors import HttpError
from .images import ImageData, Reply
from .links import ShardLink
from .service import Service
from .shard import Shard

MAX_WAITING_REQUESTS = 256
MAX_WAITING_BYTES = 1280 * 2**20

Outcome = TypeVar("Outcome")


@dataclass(eq=False)
class ImageRequest:
    """A request for one model on one shard.

    Attributes:
        key: The model's `spec_key`, if several have its name.
        size: The bytes that it holds.
    """

    owner: "ImageRequests"
    link: ShardLink
    name: str
    key: str | None
    size: int = 0

    def reserve(self, size: int) -> None:
        """It now holds so many bytes."""
        if sum(own.size for own in self.owner.admitted) - self.size + size > MAX_WAITING_BYTES:
            raise HttpError(
                429, f"requests of at most {MAX_WAITING_BYTES:,} bytes may wait at once"
            )
        self.size = size

    async def infer(self, images: Sequence[ImageData], reply: Reply[Outcome]) -> Outcome:
        link, name = self.link, self.name
        clients = sum(own.link is link and own.name == name for own in self.owner.admitted)
        call = link.call(Shard.infer, name, self.key, images, reply, clients)
        self.owner.unanswered[answer := asyncio.wrap_future(call)] = link
        try:
            await asyncio.wait([answer])
        finally:
            del self.owner.unanswered[answer]
        if answer.cancelled():
            raise HttpError(503, "the model's worker does not answer")
        return answer.result()


class ImageRequests:
    """Admits the requests of all routes that run a model. Only for the event loop.

    Attributes:
        admitted: Those that count towards the limits.
        unanswered: The calls to shards that are awaited.
    """

    def __init__(self, service: Service) -> None:
        self._service = service
        self.admitted: set[ImageRequest] = set()
        self.unanswered: dict[asyncio.Future[Any], ShardLink] = {}

    def cancel_stuck(self) -> None:
        """Fail the calls that a stop or a hung worker would leave waiting. Call it now and then."""
        for answer, link in self.unanswered.items():
            if self._service.processes.is_stopped or not (link.is_responsive or link.is_healthy):
                answer.cancel()

    def _load(self, link: ShardLink) -> tuple[bool, int]:
        return not link.is_responsive, sum(own.link is link for own in self.admitted)

    def find(self, model: str) -> ImageRequest:
        """On the least busy shard that has it. The second model of a name is `name~2`."""
        if self._service.processes.is_stopped:
            raise HttpError(503, "the server is stopping")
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
            for own in link.report.spec_keys.get(name, ()):
                having.setdefault(own, []).append(link)
        chosen = {str(place): own for place, own in enumerate(having, 1)}.get(number)
        if chosen and (up := [link for link in having[chosen] if link.is_up]):
            key = chosen if len(having) > 1 else None
            return ImageRequest(self, min(up, key=self._load), name, key)
        if chosen or not any(link.is_up for link in links):
            raise HttpError(503, "the model's worker has died, and is being replaced")
        names = dict.fromkeys(name for link in links for name in link.report.spec_keys)
        raise HttpError(404, unknown("model", model[:200], names))

    @contextmanager
    def admit(self, model: str) -> Iterator[ImageRequest]:
        request = self.find(model)
        if len(self.admitted) >= MAX_WAITING_REQUESTS:
            raise HttpError(429, f"at most {MAX_WAITING_REQUESTS} requests may wait at once")
        self.admitted.add(request)
        try:
            yield request
        finally:
            self.admitted.remove(request)
