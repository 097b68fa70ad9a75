"""What a summary says of cameras."""

import socket
from types import SimpleNamespace

import pytest

import videoinfer as vi
from videoinfer.runtime.summary import _keeps_up


def camera(refused=0, undecoded=0):
    sequencer = SimpleNamespace(frames=1000, skipped=0, dropped=undecoded)
    reader = SimpleNamespace(sequencer=sequencer, reconnects=0)
    return SimpleNamespace(refused=refused, reader=reader)


@pytest.mark.parametrize(
    ("cameras", "keeps_up"),
    [
        ([camera(refused=10, undecoded=40)], True),
        ([camera(refused=30)] * 100, False),
        ([camera(undecoded=80), *[camera()] * 99], True),
        ([camera(undecoded=900), *[camera()] * 99], False),
    ],
)
def test_few_frames_may_be_dropped_in_all_and_of_each_camera(cameras, keeps_up):
    assert _keeps_up(cameras) == keeps_up


def test_a_camera_that_never_connected_has_its_lines(shapes_model):
    def graph(stream):
        stream.infer(shapes_model).track().line(name="gate", points=[(0.5, 1), (0.5, 0)])

    with socket.socket() as refusing, vi.Pipeline(vi.Graph(graph), device="cpu") as pipeline:
        refusing.bind(("127.0.0.1", 0))
        pipeline.add_source(f"rtsp://127.0.0.1:{refusing.getsockname()[1]}/dead", name="dead")
    assert list(pipeline.summary()["sources"]["dead"]["lines"]) == ["gate"]
