"""The queue between a camera and its videos."""

import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np

from videoinfer.config import RunConfig
from videoinfer.devices.base import CpuDevice
from videoinfer.sinks.annotated_video import VideoFrame
from videoinfer.sinks.base import SinkContext
from videoinfer.sinks.encoder_pool import EncoderPool
from videoinfer.sinks.video import VideoSink


def test_a_cameras_frames_are_freed_while_the_device_is_active(monkeypatch):
    @contextmanager
    def activate(device):
        active.append(device)
        yield
        active.pop()

    def frame():
        picture = np.zeros(1)
        weakref.finalize(picture, lambda: freed.append(bool(active)))
        return VideoFrame(picture, 0.0, 0.0)

    active, freed, errors = [], [], []
    video = SimpleNamespace(drawing_seconds=0, add=lambda frame, painter: None)
    monkeypatch.setattr(CpuDevice, "activate", activate)
    monkeypatch.setattr(VideoSink, "_videos", lambda sink, wanted: [video])
    context = SinkContext(RunConfig(), CpuDevice(), None, errors.append)
    encoders = context.services[EncoderPool] = EncoderPool(context, None, 1, lambda: 1)
    sink = VideoSink(SimpleNamespace(is_live=True, finalized=False), context)
    sink._queue.put((), [frame(), frame()])
    sink.close()
    encoders.close()
    assert freed == [True, True] and not errors
