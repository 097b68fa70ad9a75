"""Files that can share a decoder are known by their bytes, and no bytes make that fail."""

import os
import random

import pytest

from tests.support.clips import Clip
from videoinfer.media.decode.sniffing import sniff_format


@pytest.mark.parametrize("container", ["mp4", "mov", "matroska", "mpegts", "avi"])
def test_like_files_agree_and_others_differ(tmp_path, container):
    def sniffed(**own):
        return sniff_format(Clip(container=container, **own).write(tmp_path / "video"))

    hevc = {"codec": "libx265"}
    kinds = [{}, {"size": (160, 240)}, hevc, hevc | {"size": (160, 240)}]
    kinds = kinds[:2] if container == "avi" else kinds
    formats = [sniffed(frames=4, **own) for own in kinds]
    assert None not in formats and len(set(formats)) == len(kinds)
    assert [sniffed(frames=5, index_first=True, **own) for own in kinds] == formats


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_only_hevc_is_told_apart_by_its_sps(tmp_path, container):
    def count(codec):
        clips = [Clip(container=container, codec=codec, frames=4, tagged=own) for own in (0, 1)]
        return len({sniff_format(clip.write(tmp_path / "video")) for clip in clips})

    assert (count("libx264"), count("libx265")) == (1, 2)


def test_what_is_no_video_has_no_format(tmp_path):
    os.mkfifo(tmp_path / "pipe.mp4")
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "text.mkv").write_text("no video")
    for path in (tmp_path, tmp_path / "missing.mp4", tmp_path / "a\0b", *tmp_path.iterdir()):
        assert sniff_format(path) is None


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_a_damaged_header_gives_some_format_or_none(tmp_path, container):
    path, chance = tmp_path / "video", random.Random(0)
    whole = Clip(container=container, codec="libx265", index_first=True).write(path).read_bytes()
    formats = set()
    for _ in range(500):
        data = bytearray(whole[: chance.choice([chance.randrange(9, 900), len(whole)])])
        for _ in range(8):
            data[chance.randrange(min(len(data), 900))] = chance.choice([0, 1, 128, 255])
        path.write_bytes(data)
        formats.add(sniff_format(path))
    assert None in formats and len(formats) > 2
