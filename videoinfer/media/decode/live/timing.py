"""How long a live source waits for things, and how much it keeps meanwhile."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class LiveTimeouts:
    """
    Attributes:
        open_seconds: To connect, and as long again to find the video stream.
        read_seconds: Without a video packet, before a camera counts as lost.
        playlist_seconds: The same for HLS, which is silent between segments.
        first_retry_seconds: The pause before reconnecting. It doubles with each failure.
        last_retry_seconds: The longest such pause.
        refused_seconds: The pause after a refused password, since a few in a row lock a host out.
        late_seconds: A frame whose packet has waited longer is dropped.
        catch_up_seconds: How long late packets are still decoded, in the hope of catching up.
        queue_packets: The most that may wait to be decoded.
        queue_bytes: Likewise.
        rate: Frames a second, for a recording that states none.
    """

    open_seconds: float = 10.0
    read_seconds: float = 5.0
    playlist_seconds: float = 30.0
    first_retry_seconds: float = 0.5
    last_retry_seconds: float = 10.0
    refused_seconds: float = 300.0
    late_seconds: float = 0.25
    catch_up_seconds: float = 1.0
    queue_packets: int = 1024
    queue_bytes: int = 32 * 2**20
    rate: float | None = None
