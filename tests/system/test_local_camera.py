"""FFmpeg's own v4l2 input, on the driver of tests/fakes/v4l2.c."""

import io
import os
import shutil
import subprocess
import sys

import av
import PIL.Image
import pytest

from tests.conftest import ROOT, need
from tests.support.clips import Clip

# As tall as HD, which would be taken for BT.709.
CLIP = Clip(size=(160, 720))
PROGRAM = """
import errno, os, sys
from pathlib import Path
import numpy as np
import videoinfer as vi
from tests.support.event_clips import frames_of
from tests.support.patience import be_patient
from tests.support.waiting import wait_for
from tests.system.test_local_camera import CLIP, frame_as

be_patient(setattr)
folder = Path(os.environ["FAKE_V4L2"])
device, model = folder / "video0", vi.model(sys.argv[1], size=320)

def plug_in(content):
    (folder / "new").write_bytes(content)
    (folder / "new").replace(device)

def failure(source, model=model):
    try:
        next(vi.run(source, model=model, device="cpu"))
    except vi.SourceError as error:
        return str(error)

# Before any model is loaded.
assert "/dev/video0: there is no such device" in failure(0, "absent.onnx")
plug_in(b"%d" % errno.EACCES)
assert "group `video`" in failure(["0"])
plug_in(b"META 1 1")
assert "metadata" in failure(["/dev/video0"])
plug_in(frame_as("YUYV"))
assert "no such format" in failure(["0#mjpeg"])

def function(stream):
    stream.infer(model).rule(lambda frame: frame.emit("mark"))
    stream.clips()

with vi.Pipeline(vi.Graph(function), device="cpu", images=True, out=folder) as pipeline:
    # The driver overrules this size.
    pipeline.add_source("0#64x48,10fps")
    stats = lambda: pipeline.summary()["sources"]["video0"]
    results = [next(iter(pipeline)) for _ in range(3)]
    device.unlink()
    wait_for(lambda: stats()["state"] == "reconnecting")
    plug_in(frame_as("MJPG"))
    # Only a JPEG's frame has three planes.
    while len(results[-1].image.planes) != 3:
        results.append(next(iter(pipeline)))
    pipeline.remove_source("video0")
    # The old one may still have the device.
    pipeline.add_source(0, name="again")
    assert next(iter(pipeline)).source == "again"
assert stats()["reconnects"] == 1 and stats()["status"] == "ok" and not stats()["failed"]
assert abs((results[2].time - results[1].time) / (results[2].frame - results[1].frame) - 0.1) < 1e-3
# The device is closed, and its buffers are unmapped.
for result in results:
    assert set(result.objects.labels) == {"rectangle", "patch"}
    assert np.abs(result.image.to_array()[200, 30] - CLIP.shown(0)[200, 30].astype(int)).max() < 6
assert frames_of(folder / next(r.events[0]["clip"] for r in results if "clip" in r.events[0]))
"""


def frame_as(fourcc):
    if fourcc == "YUYV":
        frame = av.VideoFrame.from_ndarray(CLIP.shown(0)).reformat(format="yuyv422")
        content = frame.to_ndarray().tobytes()
    else:
        PIL.Image.fromarray(CLIP.shown(0)).save(file := io.BytesIO(), "JPEG", quality=95)
        content = file.getvalue()
    return f"{fourcc} {CLIP.size[0]} {CLIP.size[1]}\n".encode() + content


@pytest.mark.skipif(sys.platform != "linux", reason="Video4Linux is Linux's")
def test_failures_formats_and_plugging_in_again(shapes_model, tmp_path):
    need(shutil.which("gcc"), "the driver needs gcc")
    driver = tmp_path / "v4l2.so"
    source = ROOT / "tests/fakes/v4l2.c"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", driver, source, "-ldl"], check=True)
    env = os.environ | {"LD_PRELOAD": str(driver), "FAKE_V4L2": str(tmp_path)}
    command = [sys.executable, "-c", PROGRAM, shapes_model]
    subprocess.run(command, env=env, cwd=ROOT, check=True, timeout=120)
