"""The delays between attempts to connect to a camera, a video server or a broker."""

import random


class Backoff:
    """Exponential back-off with jitter, so that connections lost together do not retry together."""

    def __init__(self, first_seconds: float, max_seconds: float, refused_seconds: float) -> None:
        self._first, self._max, self._refused = first_seconds, max_seconds, refused_seconds
        self._limit = first_seconds

    def after_failure(self) -> float:
        """Count a failure, and give the seconds to wait."""
        limit, self._limit = self._limit, min(2 * self._limit, self._max)
        return limit * random.uniform(0.5, 1)

    def after_refusal(self) -> float:
        """The seconds to wait after a refused login. Servers lock out a client that insists."""
        return self._refused * random.uniform(1.05, 1.2)

    def reset(self) -> None:
        """Start again from the first delay, once a connection has proved to work."""
        self._limit = self._first
