"""Fixtures for the tests of reading."""

import pytest

from videoinfer.media.decode import gop_splitter, video_reader


@pytest.fixture
def short_gops(monkeypatch):
    """Lets small clips be shared among decoders."""
    monkeypatch.setattr(video_reader, "MIN_FRAMES_TO_SHARE", 0)
    monkeypatch.setattr(gop_splitter, "_MIN_GOP_PACKETS", 4)
