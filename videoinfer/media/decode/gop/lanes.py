"""Further hardware decoders for one file, each at work on a part while its reader is behind."""

from __future__ import annotations

from collections import deque
from concurrent.futures import Future
from itertools import islice

import av

from ....devices.base import Device
from ....util.threads import executor
from ..hardware.pool import Decoder, DecoderPool, HardwareFailure, StreamFormat
from .part import Irregular, Part, Undecoded

Frames = list[av.VideoFrame | Undecoded]
MAX_LANES = 10
# Between these a lane lets the GPU be paused, and sees whether it has been cancelled.
_FRAMES_A_STEP = 16


class _Lane:
    decoder: Decoder | None = None
    # A decoder keeps the memory of all the frames that it has had out at once.
    most_frames = 0


class ParallelDecoders:
    """For the reader's thread, inside `Device.activate`. Parts come back in the order given.

    Attributes:
        packets: Of the parts under way.
        frames: How many of them will be held in memory.
    """

    def __init__(self, device: Device, pool: DecoderPool, format: StreamFormat) -> None:
        self.packets = self.frames = 0
        self._device, self._pool, self._format = device, pool, format
        self._threads = executor("lane", MAX_LANES)
        self._free: list[_Lane] = []
        self._busy: deque[tuple[_Lane, Part, Future[Frames]]] = deque()
        self._cancelled = False

    def __len__(self) -> int:
        return len(self._busy)

    def start(self, part: Part) -> None:
        lane = self._free.pop() if self._free else _Lane()
        lane.most_frames = max(lane.most_frames, len(part.wanted))
        self._busy.append((lane, part, self._threads.submit(self._decode, lane, part)))
        self.packets += len(part.shown)
        self.frames += len(part.wanted)

    def oldest(self) -> Frames:
        with self._device.waiting():
            frames = self._busy[0][2].result()
        lane, part, _ = self._busy.popleft()
        self._free.append(lane)
        self.packets -= len(part.shown)
        self.frames -= len(part.wanted)
        return frames

    def trim(self, most_lanes: int, most_frames: int) -> None:
        """Close idle decoders until all together are within these."""
        while self._free:
            lanes = [*self._free, *(busy[0] for busy in self._busy)]
            if len(lanes) <= most_lanes and sum(lane.most_frames for lane in lanes) <= most_frames:
                return
            self._retire(self._free.pop(0))

    def _decode(self, lane: _Lane, part: Part) -> Frames:
        if not lane.decoder:
            with self._device.activate():
                lane.decoder = self._borrow()
        frames: Frames = []
        coming = part.frames(lane.decoder)
        while not self._cancelled:
            with self._device.activate():
                step = list(islice(coming, _FRAMES_A_STEP))
            # The hardware may refuse only at the first packet, and then software steps in.
            last = next((frame for frame in step[::-1] if not isinstance(frame, Undecoded)), None)
            if last is not None and not self._pool.decoded(lane.decoder, last):
                raise Irregular("there is no further decoder")
            frames += step
            if len(step) < _FRAMES_A_STEP:
                break
        return frames

    def _borrow(self) -> Decoder:
        try:
            return self._pool.borrow(self._format)
        except HardwareFailure as failure:
            self._pool.give_back(self._format, None)
            raise Irregular(f"there is no further decoder: {failure}") from None

    def _retire(self, lane: _Lane) -> None:
        if lane.decoder:
            self._pool.give_back(self._format, None)
            lane.decoder = None

    def close(self) -> None:
        self._cancelled = True
        with self._device.waiting():
            self._threads.shutdown()
        for lane in (*self._free, *(busy[0] for busy in self._busy)):
            self._retire(lane)
        self._free.clear()
        self._busy.clear()
