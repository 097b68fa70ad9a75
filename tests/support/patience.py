"""Keeps a busy machine from costing live frames. Workers import it, so it needs no pytest."""

from videoinfer.media.decode.live import reader
from videoinfer.media.decode.live.packets import LiveTimeouts
from videoinfer.runtime import live_source


def be_patient(patch):
    """`patch` is `setattr` or a monkeypatch's."""
    patch(live_source, "MAX_DELAY_SECONDS", 4)
    patch(reader, "DEFAULT_TIMEOUTS", LiveTimeouts(late_seconds=4))
