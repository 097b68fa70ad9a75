"""What is known of a publisher's connection, and what the log is told of it."""

import logging
import math
import time

from ...util.urls import redact

log = logging.getLogger(__name__)

_MAX_WARNINGS = 20
# A broker that is starting up may refuse a login that it has accepted before.
_REFUSAL_GRACE_SECONDS = 30.0


class BrokerRefused(Exception):
    """A failure that waiting will not cure, such as a wrong password or certificate."""


class LoginRefused(BrokerRefused):
    """The broker refuses the login, and may lock out a client that keeps trying it."""


class BrokerStatus:
    """The state of the connection to a broker, and the few lines that the log gets about it.

    The publisher's thread writes it, apart from `warn_once`, and any thread may read it.
    """

    def __init__(self, name: str, *, stores_events: bool) -> None:
        self.connected = False
        self.connection_failures = 0
        self.last_error: str | None = None
        self.name = name
        self._outage: str | None = None
        self._warned: set[str] = set()
        self._refusals_count_from = -math.inf
        self._failing = "Events wait on disk. Other messages" if stores_events else "Its messages"

    @property
    def is_refused(self) -> bool:
        """Whether waiting is of no use, until the user corrects something."""
        return self._outage == "refused"

    def note_failure(self, reason: str, *, refused: bool = False) -> bool:
        """A connection was lost, or could not be made. Gives whether waiting is of no use."""
        if refused:
            now = time.monotonic()
            self._refusals_count_from = min(self._refusals_count_from, now + _REFUSAL_GRACE_SECONDS)
            refused = now >= self._refusals_count_from
        self.connected = False
        self.connection_failures += 1
        self.last_error = reason = redact(reason)
        if refused and self._outage != "refused":
            log.warning("%s: %s. %s count as errors for now", self.name, reason, self._failing)
            self._outage = "refused"
        elif not self._outage:
            log.warning("%s: no connection: %s. Trying again", self.name, reason)
            self._outage = "away"
        return refused

    def note_working(self) -> None:
        """More than connected: a broker that hangs up at each message has not returned."""
        self._refusals_count_from = math.inf
        if self._outage:
            self._outage = None
            # At the level of the loss, so that whoever saw that sees this.
            log.warning("%s: connected", self.name)

    def note_refusal(self, reason: str) -> None:
        """A message will never be delivered."""
        self.last_error = reason = redact(reason)
        self.warn_once(f"a message was not delivered: {reason}")

    def note_overflow(self, count: int, limit_bytes: int) -> None:
        self.last_error = (
            f"the events that wait on disk have reached {limit_bytes // 2**20} MB, so the oldest "
            f"are deleted: {count:,} so far"
        )
        log.error("%s: %s", self.name, self.last_error)

    def warn_once(self, warning: str) -> None:
        if warning not in self._warned and len(self._warned) < _MAX_WARNINGS:
            self._warned.add(warning)
            log.warning("%s: %s", self.name, warning)
