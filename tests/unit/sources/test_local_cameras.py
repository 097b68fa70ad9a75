"""What names a local camera, and what is still a file."""

from pathlib import Path

import numpy as np
import pytest

import videoinfer as vi
from videoinfer.sources.discovery import find_sources
from videoinfer.sources.source_list import read_source_list
from videoinfer.sources.spec import locate, locate_source
from videoinfer.util.local_cameras import device_and_options

BY_ID = "/dev/v4l/by-id/usb-Maker_Cam-video-index0"


@pytest.mark.parametrize(
    ("given", "location", "name"),
    [
        (0, "/dev/video0", "video0"),
        (np.int64(2), "/dev/video2", "video2"),
        ("12#MJPG", "/dev/video12#MJPG", "video12"),
        (Path("/dev/video0"), "/dev/video0", "video0"),
        (BY_ID, BY_ID, "usb-Maker_Cam-video-index0"),
    ],
)
def test_a_camera_is_live_even_while_it_is_absent(given, location, name):
    [source] = find_sources([given], pace="loop").sources
    assert (source.location, source.name, source.pace) == (location, name, None) and source.is_live


def test_a_file_named_like_a_number_comes_first(tmp_path, monkeypatch):
    (tmp_path / "0").touch()
    (tmp_path / "list.csv").write_text('url\n0\n1\n"2#640x480,15fps"\n')
    locations = [row.location for row in read_source_list(tmp_path / "list.csv")]
    assert locations == [tmp_path / "0", "/dev/video1", "/dev/video2#640x480,15fps"]
    monkeypatch.chdir(tmp_path)
    assert (locate_source("0"), locate_source(0)) == (tmp_path / "0", "/dev/video0")
    for path in (Path("1"), "./1", "/dev/null", "/dev/v4l/by-id/../../null", "2024"):
        assert isinstance(locate_source(path), Path)
    assert isinstance(locate("/dev/video0"), Path)


def test_a_mode_in_any_order():
    options = {"input_format": "yuyv422", "framerate": "7.5", "video_size": "1280x720"}
    assert device_and_options("/dev/video0#YUYV, 7.5fps,1280X720") == ("/dev/video0", options)


@pytest.mark.parametrize("given", [-1, True, 0.0, "0#720p", "0#30fps,15fps", "/dev/video0#0x0"])
def test_what_is_refused(given):
    with pytest.raises(vi.VideoInferError, match=r"camera's number|a size, a rate"):
        find_sources([given])
