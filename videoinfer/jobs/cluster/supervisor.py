"""What the coordinators of a job and of a server share: their workers' lives and messages."""

import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Generic, TypeVar

from . import messages as m
from .logins import LoginStep, WorkerLogins

log = logging.getLogger(__name__)

# A busy cluster may never place a worker, so it is waited for no longer than this.
AWAITED_SECONDS = 60
_POLL_SECONDS = 0.1
_MAX_REMEMBERED = 1000
_PROGRESS_SECONDS = 1.0


class Phase(Enum):
    """How far a worker has come."""

    STARTING = auto()
    OPEN = auto()
    LOADING = auto()
    READY = auto()
    FINISHING = auto()
    GONE = auto()


@dataclass(eq=False)
class WorkerSlot:
    """The place of one worker, which outlasts its death."""

    slot: int
    device: str
    state: Phase = Phase.STARTING
    commands: list[m.Command] = field(default_factory=list)
    logins: WorkerLogins = field(default_factory=WorkerLogins)
    has_answered: bool = False
    lives: int = 0
    false_starts: int = 0


Member = TypeVar("Member", bound=WorkerSlot)


class Supervisor(ABC, Generic[Member]):
    """Starts workers, exchanges messages with them and ends them. For one thread, but for `stop`.

    Attributes:
        failure: What has stopped the run.
    """

    # How long workers may take to store their progress after a stop.
    _stop_seconds = 1.5

    def __init__(self, launcher: m.Launcher) -> None:
        self.failure: Exception | None = None
        self.deaths = 0
        self._launcher = launcher
        self._members: dict[int, Member] = {}
        self._logged: dict[str, int] = {}
        self._progress = 0, 0.0
        self._stop_deadline = math.inf

    @abstractmethod
    def _instruct(self, member: Member) -> None:
        """Add to its `commands`, which are about to be sent."""

    def _start(self, member: Member, opening: m.Open) -> None:
        """Also after a death."""
        self._members[member.slot] = member
        member.commands, member.state, member.has_answered = [opening], Phase.STARTING, False
        self._launcher.start(member.slot)

    def _in(self, *states: Phase) -> list[Member]:
        return [member for member in self._members.values() if member.state in states]

    @property
    def is_running(self) -> bool:
        return any(member.state is not Phase.GONE for member in self._members.values())

    @property
    def is_stopped(self) -> bool:
        return self._stop_deadline < math.inf

    def stop(self) -> None:
        """Safe in a signal handler."""
        self._stop_deadline = min(self._stop_deadline, time.monotonic() + self._stop_seconds)

    def fail(self, error: Exception) -> None:
        self.failure = self.failure or error
        self.stop()

    def _exchange(self, *, is_over: bool) -> Iterator[tuple[Member, m.Event | m.Death]]:
        """Send commands to those that have answered, and wait a moment for events.

        Args:
            is_over: There is no more work, so that the workers are to finish.
        """
        self._give_commands(is_over or self.is_stopped)
        for slot, answer in self._launcher.receive(_POLL_SECONDS):
            member = self._members[slot]
            if member.state is Phase.GONE:
                continue
            if isinstance(answer, m.Death):
                member.lives += 1
                member.logins.release()
                member.false_starts += member.state not in (Phase.READY, Phase.FINISHING)
                # After a stop, a signal to the whole group may have done it.
                self.deaths += not self.is_stopped
                yield member, answer
                continue
            member.has_answered = True
            for event in answer:
                if isinstance(event, m.LogRecord):
                    self._forward_log(slot, event)
                elif not isinstance(event, LoginStep):
                    yield member, event
                # An earlier event may have had it dismissed.
                elif member not in self._in(Phase.GONE):
                    member.logins.note(event)

    def _give_commands(self, is_over: bool) -> None:
        for member in self._members.values():
            is_working = member.state in (Phase.READY, Phase.FINISHING)
            if is_over and (not is_working or time.monotonic() > self._stop_deadline):
                self._dismiss(member)
            if not member.has_answered or member.state is Phase.GONE:
                continue
            member.commands += member.logins.turns()
            if is_over:
                member.state = Phase.FINISHING
                member.commands.append(m.Finish(at_once=self.is_stopped))
            else:
                self._instruct(member)
            self._launcher.send(member.slot, member.commands)
            member.commands, member.has_answered = [], False

    def _forward_log(self, slot: int, record: m.LogRecord) -> None:
        """Workers that load the same models have the same to say."""
        if record.level < logging.INFO:
            # Progress, of which one worker's is shown for as long as it comes.
            if slot == self._progress[0] or time.monotonic() > self._progress[1]:
                self._progress = slot, time.monotonic() + _PROGRESS_SECONDS
                log.log(record.level, "%s", record.message)
            return
        if len(self._logged) > _MAX_REMEMBERED:
            self._logged.clear()
        if self._logged.setdefault(record.message, slot) == slot:
            log.log(record.level, "%s", record.message)

    def _dismiss(self, member: Member, *, is_done: bool = False) -> None:
        if member.state is not Phase.GONE:
            member.state = Phase.GONE
            member.logins.release()
            self._launcher.dismiss(member.slot, is_done=is_done)
