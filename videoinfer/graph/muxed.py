"""Frames of many live sources as one batch, through the first steps that their graphs share.

Note [Muxing]: a camera gives one frame at a time, and what Python does for a batch costs about as
much for one frame as for thirty. So the frames of a tick make one request and one call to the
tracker. From the first step that is a source's own, such as a rule, a line or a cascade, each
source's frames go on in its own executor. They wait there meanwhile, which keeps their order.
"""

import threading
from collections import deque
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from .batch import Detections, FrameBatch, ends_before
from .executor import GraphExecutor, InFlight
from .ops.infer import Submit


class MuxedBatch(FrameBatch):
    """The batches of several sources, of equal formats, end to end."""

    def __init__(self, members: Sequence[FrameBatch]) -> None:
        first = members[0]
        numbers = [number for member in members for number in member.numbers]
        times = [seconds for member in members for seconds in member.times]
        pictures = [picture for member in members for picture in member._pictures]
        super().__init__("", numbers, times, pictures, first._device)
        self.members, self.is_live = members, True
        self.starts = [0, *accumulate(map(len, members))]

    def demux(self) -> None:
        """Give each member what was found in its frames."""
        spans = list(zip(self.members, pairwise(self.starts), strict=True))
        for node, found in self.detections.items():
            objects, frames, infos = found.objects, found.frames, found.track_infos
            if objects.predicted is not None:
                # Predictions follow at the end, and must stay behind their own source's objects.
                owners = np.searchsorted(self.starts, frames, "right")
                order = np.argsort(owners, kind="stable")
                objects, frames = objects[order], frames[order]
                infos = {tracker: own[order] for tracker, own in infos.items()}
            rows = pairwise([0, *ends_before(frames, self.starts[1:])])
            for (member, (first, end)), (top, bottom) in zip(spans, rows, strict=True):
                own = Detections(
                    objects[top:bottom], frames[top:bottom] - first, found.ran[first:end]
                )
                for tracker, all_infos in infos.items():
                    own.track_infos[tracker] = all_infos[top:bottom]
                member.detections[node] = own
        for member, (first, end) in spans:
            member.fixed_seconds = self.fixed_seconds.copy()
            for frame in range(first, end) if self.extras or self.at_max_objects else ():
                member.at_max_objects += [frame - first] * self.at_max_objects.count(frame)
                if frame in self.extras:
                    member.extras[frame - first] = self.extras[frame]


class MuxedExecutor:
    """Runs the first steps for all the sources whose plans have one `mux_key`, in order."""

    def __init__(self) -> None:
        self._finished: deque[GraphExecutor] = deque()
        self._lock = threading.Lock()
        self._in_flight: deque[tuple[InFlight, Sequence[InFlight]]] = deque()

    def enter(self, members: Sequence[InFlight]) -> bool:
        """Take parked batches of different sources, and submit them as one.

        True if they are back at once, as when no model is due. Their sources must move them on.
        """
        first = members[0]
        batch = MuxedBatch([own.batch for own in members]) if len(members) > 1 else first.batch
        batch.receiver, self.fail = self, first.executor.fail
        item = InFlight(batch, first.plan, first.executor)
        with self._lock:
            while isinstance(step := first.plan.steps[item.step], Submit):
                step(batch)
                item.step += 1
            self._in_flight.append((item, members))
            return len(self._in_flight) == 1 and bool(self._run_steps())

    def advance(self) -> None:
        with self._lock:
            self._finished += self._run_steps()
        # One at a time, so that a source's slow rule leaves the others to another thread.
        while True:
            try:
                executor = self._finished.popleft()
            except IndexError:
                return
            executor.resume()

    def _run_steps(self) -> list[GraphExecutor]:
        """Gives the executors that have got frames back."""
        finished: list[GraphExecutor] = []
        while self._in_flight:
            item, members = self._in_flight[0]
            while (place := item.step) < item.plan.muxed_steps:
                peers = [(own.plan.steps[place], own.batch) for own in members]
                if item.plan.steps[place].run_muxed(item.batch, peers):
                    return finished
                item.step += 1
            self._in_flight.popleft()
            if isinstance(item.batch, MuxedBatch):
                item.batch.demux()
            finished += [own.executor.unpark(own, place) for own in members]
        return finished
