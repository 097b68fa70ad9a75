"""Decides what is pixelated in each frame of one source, for all of its pictures.

Note [Looking ahead]: a file's frame is covered by what the next runs of its models find, so its
burst waits here, with its results, until those have come. Waiting frames hold no credits, or the
frames that they wait for might never be read. They have a limit of their own. Each frame's regions
depend only on the tracker's state before it and on later frames, so a checkpoint needs that state
alone, and a resumed video is covered exactly as an unbroken one.
"""

from __future__ import annotations

import logging
import math
import time
from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING

import msgspec
import numpy as np
from numpy.typing import NDArray

from ..frames import PictureFormat
from ..overlay.region_tracker import LOOKBACK_SECONDS, RegionTracker
from ..overlay.regions import ANYWHERE, Box, Regions
from ..util.saved_state import restore_state, unwrap, wrap
from .burst import FrameBatch
from .checkpoint import Checkpoint
from .flow import Passage
from .plan import ExecutionPlan

if TYPE_CHECKING:
    from .source import Delivery

log = logging.getLogger(__name__)

# Of decoded frames that wait, for each file. The frames are a lower limit for very large ones.
MAX_WAITING_BYTES, MIN_WAITING_FRAMES = 256 * 2**20, 32
# The first finds an object, and the second tells how it moves.
_RUNS_AWAITED = 2


class _State(msgspec.Struct):
    """
    Attributes:
        blind: The finders whose objects may be anywhere, until they have run.
    """

    tracker: RegionTracker
    blind: set[str]


@dataclass(slots=True, eq=False)
class _Frame:
    burst: FrameBatch
    seconds: float
    is_blind: bool


class Pixelator:
    """Gives each of a source's bursts its `regions`. For one thread at a time.

    Args:
        plan: The first whose bursts it is given.
        start: The checkpoint from which a file goes on.

    Attributes:
        waiting_frames: Those of the bursts that `put` has yet to give back.
    """

    def __init__(
        self, plan: ExecutionPlan, *, is_live: bool, start: Checkpoint | None = None
    ) -> None:
        self.waiting_frames = 0
        self._plan, self._is_live = plan, is_live
        self._state = _State(RegionTracker(), set(self._finders()))
        self._recent_runs: dict[str, deque[float]] = {}
        self._frames: deque[_Frame] = deque()
        self._waiting: deque[tuple[Delivery, Passage]] = deque()
        self._has_warned = False
        if start and start.pixelation:
            self._state = unwrap("pixelation", start.pixelation, _State)
        elif start:
            self._migrate(start)

    def _migrate(self, start: Checkpoint) -> None:
        """Checkpoints without `pixelation` have the objects of the last run in a video's scene."""
        scene = restore_state(start.videos[0].scene)
        objects, state = scene["objects"], self._state
        for finder in self._finders():
            rows = [row for row, name in enumerate(objects["models"]) if name == finder]
            labels = [objects["labels"][row] for row in rows]
            found = _detections(labels, objects["xyxy"][rows] / np.tile(scene["size"], 2))
            state.tracker.update(finder, scene["time"], found, self._plan.pixelated)
        if scene["is_known"]:
            state.blind &= set(scene["failed_models"])

    def save(self) -> bytes:
        return wrap("pixelation", self._state)

    def update(self, passage: Passage) -> None:
        """Take in the next finished burst. A live source's has its regions at once."""
        burst = passage.burst
        if passage.plan is not self._plan:
            self._change_plan(passage.plan)
        if not self._plan.pixelated:
            return
        if burst.follows_outage:
            self._state.blind = set(self._finders())
        found, failed = self._found(burst), burst.failed_frames()
        entered = {place: index for index, place in enumerate(burst.places)}
        max_frames = max(MAX_WAITING_BYTES // _frame_bytes(burst.format), MIN_WAITING_FRAMES)
        for place, seconds in enumerate(burst.given_times):
            index = entered.get(place)
            for node, every in self._plan.pixelated_finders.items():
                finder = self._plan.finders[node]
                if index is not None and burst.blocks[node].ran[index]:
                    self._take_run(finder, seconds, None if index in failed else found[node][index])
                elif burst.given_numbers[place] % every == 0:
                    self._state.tracker.rest(finder, seconds)
            self._frames.append(_Frame(burst, seconds, index in failed or bool(self._state.blind)))
            if len(self._frames) > max_frames:
                self._settle_early()
            while self._frames and (self._is_live or self._is_ready(self._frames[0], seconds)):
                self._settle()

    def put(self, delivery: Delivery, passage: Passage) -> list[tuple[Delivery, Passage]]:
        """After `update`. Gives the bursts that now have all their regions, in order."""
        self._waiting.append((delivery, passage))
        self.waiting_frames += len(passage.burst.given_times)
        return self._release()

    def flush(self, *, finished: bool) -> list[tuple[Delivery, Passage]]:
        """Gives all that wait, since no more frames will come."""
        while self._frames:
            self._frames[0].is_blind |= self._is_unchecked(self._frames[0])
            self._settle()
        for delivery, _ in () if finished else self._waiting:
            # The run that resumes will see further, and must draw these frames again.
            delivery.checkpoint = None
        return self._release()

    def _release(self) -> list[tuple[Delivery, Passage]]:
        ready, unsettled = [], self._frames[0].burst if self._frames else None
        while self._waiting and self._waiting[0][1].burst is not unsettled:
            ready.append(self._waiting.popleft())
            delivery, passage = ready[-1]
            self.waiting_frames -= len(passage.burst.given_times)
            # The wait was for the models, and must not count as the video's.
            delivery.made_at = time.monotonic()
        return ready

    def _finders(self) -> list[str]:
        return [self._plan.finders[node] for node in self._plan.pixelated_finders]

    def _change_plan(self, plan: ExecutionPlan) -> None:
        old, self._plan, state = self._plan, plan, self._state
        if finders := self._finders():
            state.tracker.keep_finders(finders)
            # Nothing is known of a new label, or of a new finder's objects.
            known = state.tracker.ran_at if set(plan.pixelated) <= set(old.pixelated) else {}
            state.blind = {name for name in finders if name in state.blind or name not in known}
        else:
            while self._frames:
                self._settle()
            state.tracker = RegionTracker()

    def _found(self, burst: FrameBatch) -> dict[int, list[list[tuple[str, Box]]]]:
        """By node and frame, all that the model found, whatever rules have dropped since."""
        found, size = {}, [burst.format.width, burst.format.height] * 2
        for node in self._plan.pixelated_finders if burst.numbers else ():
            block = burst.blocks[node]
            labels, boxes = block.objects.labels, block.objects.xyxy / size
            rows = (block.frames == frame for frame in range(len(burst)))
            found[node] = [_detections(labels[own].tolist(), boxes[own]) for own in rows]
        return found

    def _take_run(self, finder: str, seconds: float, found: list[tuple[str, Box]] | None) -> None:
        state = self._state
        if found is not None and state.tracker.update(finder, seconds, found, self._plan.pixelated):
            state.blind.discard(finder)
            self._recent_runs.setdefault(finder, deque(maxlen=_RUNS_AWAITED)).append(seconds)
        else:
            state.blind.add(finder)

    def _is_ready(self, frame: _Frame, now: float) -> bool:
        runs = (self._recent_runs.get(finder, deque()) for finder in self._finders())
        return frame.is_blind or (
            now >= frame.seconds + LOOKBACK_SECONDS
            and all(len(own) == _RUNS_AWAITED and own[0] > frame.seconds for own in runs)
        )

    def _is_unchecked(self, frame: _Frame) -> bool:
        """Whether an object may have come that no run has had the chance to find."""
        checked_at = self._state.tracker.checked_at
        return any(checked_at.get(name, -math.inf) < frame.seconds for name in self._finders())

    def _settle_early(self) -> None:
        """The oldest frame can wait no longer. If no later one has been checked, hide it all."""
        if self._is_unchecked(frame := self._frames[0]):
            frame.is_blind = True
            if not self._has_warned:
                self._has_warned = True
                log.warning(
                    "%s: only %d frames can wait for the detector's next run, so earlier ones are "
                    "pixelated whole. Lower `every`.",
                    frame.burst.source,
                    len(self._frames) - 1,
                )
        self._settle()

    def _settle(self) -> None:
        frame = self._frames.popleft()
        burst = frame.burst
        labelled = self._state.tracker.regions(
            frame.seconds, burst.format.width / burst.format.height
        )
        burst.regions.append(ANYWHERE if frame.is_blind else Regions(labelled))


def _detections(labels: list[str], boxes: NDArray[np.float64]) -> list[tuple[str, Box]]:
    """Those that are in the frame, cut off at its edge."""
    clipped = boxes.clip(0, 1).tolist()
    return [
        (label, (x0, y0, x1, y1))
        for label, (x0, y0, x1, y1) in zip(labels, clipped, strict=True)
        if x1 > x0 and y1 > y0
    ]


def _frame_bytes(format: PictureFormat) -> int:
    return sum(map(math.prod, format.plane_shapes())) * format.layout.sample_bytes
