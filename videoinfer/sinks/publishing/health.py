"""What is known of a publisher's broker, and the few lines that the log gets about it."""

from __future__ import annotations

import logging
import math
import time

from ...util.urls import redact

log = logging.getLogger(__name__)

_MAX_REMARKS = 20
# A broker that is starting up may turn away a login that it has taken before.
_DOUBT_SECONDS = 30.0


class Health:
    """Written by the publisher's thread, apart from `say_once`, and read by any."""

    def __init__(self, name: str) -> None:
        self.connected = False
        self.connection_failures = 0
        self.last_error: str | None = None
        self._name = name
        self._outage: str | None = None
        self._said: set[str] = set()
        self._refusals_count_from = -math.inf

    def failed(self, reason: str, *, refused: bool = False) -> bool:
        """A connection was lost, or could not be made. Gives whether waiting is of no use."""
        if refused:
            now = time.monotonic()
            self._refusals_count_from = min(self._refusals_count_from, now + _DOUBT_SECONDS)
            refused = now >= self._refusals_count_from
        self.connected = False
        self.connection_failures += 1
        self.last_error = reason = redact(reason)
        if refused and self._outage != "refused":
            log.warning("%s: %s. Its messages count as errors for now", self._name, reason)
            self._outage = "refused"
        elif not self._outage:
            log.warning("%s: no connection: %s. Trying again", self._name, reason)
            self._outage = "away"
        return refused

    def activate(self) -> None:
        """More than connected: a broker that hangs up at each message has not returned."""
        self._refusals_count_from = math.inf
        if self._outage:
            self._outage = None
            # At the level of the loss, so that whoever saw that sees this.
            log.warning("%s: connected", self._name)

    def refused(self, reason: str) -> None:
        """A message will never be delivered."""
        self.last_error = reason = redact(reason)
        self.say_once(f"a message was not delivered: {reason}")

    def say_once(self, remark: str) -> None:
        if remark not in self._said and len(self._said) < _MAX_REMARKS:
            self._said.add(remark)
            log.warning("%s: %s", self._name, remark)
