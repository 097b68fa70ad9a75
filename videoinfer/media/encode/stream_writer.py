"""Publishes video to an RTSP or RTMP server, with low delay."""

from __future__ import annotations

import ssl
import time

import numpy as np
from numpy.typing import NDArray

from ...util import urls
from ..decode.live.timing import LiveTimeouts
from .encoder import Encoder, EncoderSetup, Writer
from .faults import Guard
from .muxer_process import Destination, MuxerProcess
from .muxing import TICKS_PER_SECOND
from .options import check_url
from .stream_sender import StreamSender

_TIMING = LiveTimeouts()


def _destination(checked_url: str, codec: str, timing: LiveTimeouts) -> Destination:
    url, flags = urls.split_flags(checked_url)
    options = {"flush_packets": "1", "tls_verify": "0" if "unverified" in flags else "1"}
    if authorities := ssl.get_default_verify_paths().cafile:
        options["ca_file"] = authorities
    if url.startswith("rtsp"):
        # FFmpeg counts AV1 over RTP as an experiment.
        container, own = "rtsp", {"rtsp_transport": "tcp", "strict": "experimental"}
    else:
        container, own = "flv", {"flvflags": "no_duration_filesize", "tcp_nodelay": "1"}
    return Destination(
        url, container, options | own, codec, timing.open_seconds, timing.read_seconds
    )


class StreamWriter(Writer):
    """A server's troubles are logged and counted, and never raised.

    It is for one thread at a time, but any may read its attributes or call `interrupt`.

    Args:
        paced: The frames come from a file, so `write` waits for each one's time, and for a slow
            server. Otherwise it never waits.
    """

    def __init__(
        self, url: str, setup: EncoderSetup, *, paced: bool, timing: LiveTimeouts = _TIMING
    ) -> None:
        check_url(url)
        url = urls.check_url(url)
        label = urls.redact(url)
        self._guard = Guard(label)
        self._paced, self._late_seconds = paced, timing.late_seconds
        self._origin: float | None = None
        with self._guard:
            # RTMP counts milliseconds.
            self._encoder = Encoder(setup, live=True, least_step=TICKS_PER_SECOND // 1000)
        relay = MuxerProcess(_destination(url, setup.options.codec, timing))
        self._uplink = StreamSender(relay, label, timing, lossless=paced)

    @property
    def dropped(self) -> int:
        """Frames that were not sent."""
        return self._uplink.dropped

    @property
    def message(self) -> str | None:
        """What is wrong now."""
        return self._uplink.message

    def write(self, nv12: NDArray[np.uint8], seconds: float) -> None:
        with self._guard:
            wanted, keyframe = self._uplink.admit(self._due(seconds))
            if wanted:
                for coded in self._encoder.encode(nv12, seconds, keyframe=keyframe):
                    self._uplink.put(coded)

    def interrupt(self) -> None:
        """Ends the broadcast, and any wait in `write` or `finish`. It must still be closed."""
        self._uplink.interrupt()

    def finish(self) -> None:
        """Sends what is left, takes leave of the server, and closes."""
        try:
            with self._guard:
                for coded in self._encoder.drain():
                    self._uplink.put(coded)
                self._uplink.finish()
        finally:
            self.close()

    def close(self) -> None:
        """Abandons what has not been sent."""
        self._guard.shut()
        self._uplink.close()
        self._encoder.close()

    def _due(self, seconds: float) -> float:
        now = time.monotonic()
        if not self._paced:
            return now
        # Time that the pipeline has lost is not made up in a rush.
        if self._origin is None or self._origin + seconds < now - self._late_seconds:
            self._origin = now - seconds
        return self._origin + seconds
