"""A camera on this machine, read through FFmpeg's Video4Linux input."""

import errno
import time
from collections.abc import Iterator
from typing import Any

import av
from av.container import Flags, InputContainer

from ....util.local_cameras import device_and_options, explain_failure
from ..demuxer import OPEN_ARGUMENTS
from .camera import Camera, reason
from .connection import CameraConnection
from .packets import LiveTimeouts

_POLL_SECONDS = 0.004
# A source that has just been removed closes the device in the background.
_RELEASE_SECONDS, _RETRY_SECONDS = 1.0, 0.05


class DeviceConnection(CameraConnection):
    """An open Video4Linux device. It is polled, since nothing could end a read that blocks."""

    def _open(self, location: str, timeouts: LiveTimeouts) -> InputContainer:
        device, options = device_and_options(location)
        options |= {"fflags": f"+{Flags.non_block.value}", "fpsprobesize": "0"}
        timeout = timeouts.open_seconds, None
        # Not `options`, which would give the decoder that size even if the driver chose another.
        container: InputContainer = av.open(
            device, "r", "v4l2", container_options=options, timeout=timeout, **OPEN_ARGUMENTS
        )
        return container

    def packets(self) -> Iterator[Any]:
        while True:
            if (packet := self._next_copy()) is None:
                time.sleep(_POLL_SECONDS)
            yield packet

    def _next_copy(self) -> Any:
        """FFmpeg's packets are the driver's few buffers, which closing the device unmaps."""
        try:
            lent: Any = next(self.container.demux())
        except BlockingIOError:
            return None
        if not lent.size:  # The driver has found it damaged.
            return None
        packet = av.Packet(lent.size)
        packet.update(lent)
        packet.stream, packet.is_keyframe = self.stream, lent.is_keyframe
        packet.pts, packet.dts = lent.pts, lent.dts
        return packet


class LocalCamera(Camera):
    """A camera that is opened again whenever it is plugged back in."""

    def _connect(self) -> CameraConnection:
        timeouts = self._timeouts
        given = self._url, timeouts, self._rate, timeouts.read_seconds, self._last_due
        deadline = time.monotonic() + _RELEASE_SECONDS
        while True:
            try:
                # Its reads end by themselves, so the watchdog leaves them time to.
                return DeviceConnection(*given, times_reads=True)
            except av.FFmpegError as error:
                may_be_freed = error.errno == errno.EBUSY and time.monotonic() < deadline
                if not may_be_freed or self._stopped.wait(_RETRY_SECONDS):
                    raise

    def _why_not_connected(self, error: Exception) -> str:
        return explain_failure(error) or reason(error)
