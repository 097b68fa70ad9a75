"""The base class of the transports, which empty a publisher's queue into a broker or a webhook."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import msgspec

from .messages import Message
from .options import PublishOptions
from .outbox import Outbox


class Transport(ABC):
    """Moves messages from an outbox to a broker, over one connection. See `options.SCHEMES`.

    Args:
        should_stop: Whether the thread is to end. No call may go long without asking.

    Attributes:
        answers: How many messages the broker has accepted or refused.
        retry_seconds: How long the broker has asked to be left alone.
        stop_seconds: How long closing waits for the thread, which a call that cannot be
            interrupted may hold up. After that it ends in the background.
    """

    stop_seconds = 5.0

    def __init__(
        self, options: PublishOptions, outbox: Outbox, should_stop: Callable[[], bool]
    ) -> None:
        self.answers, self.retry_seconds = 0, 0.0
        self._options, self._should_stop = options, should_stop
        self._outbox, self._status = outbox, outbox.status
        # The other half of the queue stays where a newer message can replace an older one.
        self._window = (options.queue + 1) // 2

    @abstractmethod
    def run(self) -> None:
        """Connect, and send until the thread is to end. Leaves nothing open.

        Raises:
            OSError: The connection failed, and a new one may do.
            BrokerRefused: A new connection would fail too.
        """

    def _take(self, window: int) -> Iterator[tuple[Message, bytes]]:
        for message in self._outbox.take(window):
            try:
                payload = message.batch.payload(message.position)
            except FileNotFoundError:
                self._outbox.finalize([message], "claimed")
            except msgspec.DecodeError:
                self._refuse(message, "its file on disk is damaged")
            except (TypeError, ValueError, OverflowError) as error:
                self._refuse(message, f"it cannot be written as JSON: {error}")
            else:
                yield message, payload

    def _deliver(self, messages: list[Message]) -> None:
        if messages:
            self.answers += len(messages)
            self._status.note_working()
            self._outbox.finalize(messages, "delivered")
            messages.clear()

    def _refuse(self, message: Message, reason: str) -> None:
        self.answers += 1
        self._status.note_refusal(reason)
        self._outbox.finalize([message], "error")

    def _note_connected(self) -> None:
        self._status.connected = True
        if not self._outbox:
            self._status.note_working()
