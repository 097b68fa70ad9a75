"""A decoder that has had one file gives the next exactly as a new decoder would."""

from fractions import Fraction
from itertools import chain, combinations
from types import SimpleNamespace

import av
import av.logging
import pytest

from tests.fakes.nvdec import FakeNvdecPool
from tests.support.decoders import read, rig_of
from tests.support.encoded import noise
from tests.support.reading import clip
from videoinfer.devices.base import CpuDevice

SIZE = 192, 144
BT709 = "colorprim=bt709:transfer=bt709:colormatrix=bt709"
# By name, the encoder's parameters. Each of these groups can share one decoder.
H264 = {
    "baseline.mp4": "crf=33:bframes=0:ref=1:cabac=0:8x8dct=0:weightp=0",
    "high.mp4": "crf=18",
    "matrices.mkv": "crf=24:cqm=jvt:chroma-qp-offset=4",
    "bt709.mp4": f"crf=28:{BT709}",
    "bt601.mp4": "crf=28:colormatrix=smpte170m",
    "wide.mp4": "crf=26:sar=4/3",
    "turned.mp4": "crf=22",
    "in_band.mkv": "crf=30:repeat-headers=1:bframes=1",
}
HEVC = {
    "hevc_a.mp4": "crf=22",
    "hevc_b.mp4": "crf=33:cbqpoffs=4",
    "hevc_c.mkv": "crf=28:signhide=0:deblock=2,2",
}
# Each of these would leave a mark, or needs other surfaces.
OTHERS = {
    "references.mp4": "crf=24:ref=12",
    "interlaced.mp4": "crf=24:interlaced=1",
    "full_range.mp4": "crf=24:fullrange=on",
    "hlg_message.mp4": "crf=24:alternative-transfer=arib-std-b67",
    "other_id.mp4": "crf=24:sps-id=3",
    "stream.ts": "crf=20",
    "gap.mp4": "crf=25:bframes=2:b-adapt=0:b-pyramid=none",
    "hevc_small_blocks.mp4": "crf=24:ctu=16",
    "hevc_hlg_message.mp4": "crf=24:atc-sei=18",
}


def write(path, parameters):
    codec = "265" if path.name.startswith("hevc") else "264"
    quiet = ":log-level=none:pools=none" * (codec == "265")
    with av.open(path, "w") as out:
        options = {f"x{codec}-params": f"{parameters}:keyint=12:scenecut=0{quiet}"}
        stream = out.add_stream(f"libx{codec}", 25, options)
        stream.width, stream.height, stream.codec_context.thread_count = *SIZE, 1
        if path.stem == "turned":
            stream.set_display_rotation(90)
        frames = [av.VideoFrame.from_ndarray(noise(n, SIZE), "yuv420p") for n in range(16)]
        for number, frame in enumerate(frames):
            frame.pts, frame.time_base = number, Fraction(1, 25)
        packets = [packet for frame in [*frames, None] for packet in stream.encode(frame)]
        out.mux([p for n, p in enumerate(packets) if (path.stem, n) != ("gap", 5)])
    return path


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharing")
    return {name: write(folder / name, own) for name, own in (H264 | HEVC | OTHERS).items()}


class Watched:
    """A decoder that notes each time that FFmpeg sets up its hardware."""

    def __init__(self, decoder, setups):
        vars(self).update(_decoder=decoder, _setups=setups)

    def __getattr__(self, name):
        return getattr(self._decoder, name)

    def __setattr__(self, name, value):
        setattr(self._decoder, name, value)

    def decode(self, packet):
        level = av.logging.get_level()
        av.logging.set_level(av.logging.DEBUG)
        try:
            with av.logging.Capture() as lines:
                return self._decoder.decode(packet)
        finally:
            av.logging.set_level(level)
            self._setups.extend(text for *_, text in lines if "chosen by get_format" in text)


@pytest.fixture(params=["fake", pytest.param("nvdec", marks=pytest.mark.gpu)])
def rig(request, monkeypatch):
    def watching(rig):
        rig.setups, original = [], rig.pool._open
        rig.pool._open = lambda wanted: Watched(original(wanted), rig.setups)
        return rig

    if request.param == "fake":
        yield watching(SimpleNamespace(device=CpuDevice(), pool=FakeNvdecPool()))
    else:
        with rig_of("nvdec", monkeypatch) as real:
            yield watching(real)


def check_in_turn(rig, paths):
    expected = {path: read(path) for path in set(paths)}
    for before, path in zip([None, *paths], paths, strict=False):
        found, wanted = read(path, rig), expected[path]
        assert found.decoder == "nvdec", (before, path, found.reason)
        for part in ("frames", "looks", "lost", "fault"):
            assert getattr(found, part) == getattr(wanted, part), (before, path)


def each_after_each(paths):
    return list(chain.from_iterable((a, b, a) for a, b in combinations(paths, 2)))


@pytest.mark.parametrize("names", [H264, HEVC], ids=["h264", "hevc"])
def test_files_that_differ_in_parameter_sets_share_one_decoder(rig, videos, names):
    check_in_turn(rig, each_after_each([videos[name] for name in names]))
    assert len(rig.setups) == 1


@pytest.mark.parametrize("name", OTHERS)
def test_an_unusual_file_neither_leaves_nor_takes_a_mark(rig, videos, name):
    usual = ["hevc_a.mp4"] if name.startswith("hevc") else ["baseline.mp4", "bt709.mp4"]
    check_in_turn(rig, [videos[own] for other in usual for own in (other, name, other, name)])


def test_the_files_do_differ(videos):
    seen = {name: read(path) for name, path in videos.items()}
    assert len({repr(own.frames) for own in seen.values()}) == len(videos)
    assert {name for name, own in seen.items() if own.looks[0][0]} == {
        "hlg_message.mp4",
        "hevc_hlg_message.mp4",
    }
    assert seen["gap.mp4"].lost == 1 and seen["interlaced.mp4"].looks[0][1]


def joined(path, *parts):
    path.write_bytes(b"".join(part.read_bytes() for part in parts))
    return path


def test_a_parameter_set_that_changes_within_a_file_is_restored_for_the_next(rig, tmp_path):
    first, second = (write(tmp_path / f"{crf}.h264", f"crf={crf}") for crf in (18, 33))
    both = joined(tmp_path / "both.h264", first, second)
    check_in_turn(rig, [both, first, both, second])
    assert len(rig.setups) == 1


def test_a_decoder_that_met_a_further_pps_is_kept_for_files_like_that(rig, tmp_path):
    first, second = (write(tmp_path / f"{crf}.h264", f"crf={crf}") for crf in (18, 33))
    # The least that a PPS with the id 1 can be.
    (tmp_path / "pps").write_bytes(b"\0\0\1\x68\x53\x8e\x20")
    further = joined(tmp_path / "further.h264", first, tmp_path / "pps", first)
    check_in_turn(rig, [further, further])
    assert len(rig.setups) == 1
    check_in_turn(rig, [second])
    assert len(rig.setups) == 2


@pytest.mark.parametrize("change", ["interlaced=1", "sps-id=1"])
def test_a_decoder_that_met_another_sps_is_not_lent_again(rig, tmp_path, change):
    first = write(tmp_path / "first.h264", "crf=20")
    both = joined(tmp_path / "both.h264", first, write(tmp_path / "b.h264", f"crf=20:{change}"))
    read(both, rig)
    assert not rig.pool._idle
    check_in_turn(rig, [first])


def test_a_shared_decoder_starts_at_hidden_frames_and_open_gops(rig):
    names = ["plain.mp4", "open_gop.mp4", "edit_list.mp4", "rotate_180.mp4"]
    check_in_turn(rig, each_after_each([clip(name) for name in names]))
