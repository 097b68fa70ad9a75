"""Keeps a busy machine from costing live frames. Workers import it, so it needs no pytest."""

import functools

from videoinfer.media.live import Feed, Timing
from videoinfer.runtime import live_run


def be_patient(patch, **timing):
    """`patch` is `setattr` or a monkeypatch's."""
    patch(live_run, "_PATIENCE_SECONDS", timing["late_seconds"])
    patch(live_run, "Feed", functools.partial(Feed, timing=Timing(**timing)))
