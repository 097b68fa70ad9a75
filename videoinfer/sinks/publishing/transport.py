"""What MQTT and Kafka have in common: one client's life, on the publisher's thread."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

from .health import Health
from .messages import Message
from .options import PublishOptions
from .outbox import Outbox


class Refused(Exception):
    """The broker is there, but waiting will not help: a wrong password or certificate, say."""


class LoginRefused(Refused):
    """The broker turns the login away, and may lock out a client that keeps trying it."""


class Transport(ABC):
    """Moves messages from an outbox to a broker.

    Args:
        ending: Whether the thread is to end. No call may go long without asking.

    Attributes:
        answers: How many messages the broker has accepted or refused.
    """

    def __init__(
        self, options: PublishOptions, outbox: Outbox, health: Health, ending: Callable[[], bool]
    ) -> None:
        self.answers = 0
        self._options = options
        self._outbox = outbox
        self._health = health
        self._ending = ending
        # The other half of the queue stays where a newer message can replace an older one.
        self._window = (options.queue + 1) // 2

    @abstractmethod
    def run(self) -> None:
        """Connect, and send until the thread is to end. Leaves nothing open.

        Raises:
            OSError: The connection failed, and a new one may do.
            Refused: See there.
        """

    def _take(self, window: int) -> Iterator[tuple[Message, bytes]]:
        for message in self._outbox.take(window):
            try:
                payload = message.parcel.payload(message.position)
            except (TypeError, ValueError, OverflowError) as error:
                self._refuse(message, f"it cannot be written as JSON: {error}")
            else:
                yield message, payload

    def _deliver(self, messages: list[Message]) -> None:
        if messages:
            self.answers += len(messages)
            self._health.activate()
            self._outbox.settle(messages, delivered=True)
            messages.clear()

    def _refuse(self, message: Message, reason: str) -> None:
        self.answers += 1
        self._health.refused(reason)
        self._outbox.settle([message], delivered=False)

    def _note_connected(self) -> None:
        self._health.connected = True
        if not self._outbox:
            self._health.activate()
