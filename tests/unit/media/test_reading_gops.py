"""Skipping GOPs, or decoding them in parallel, gives the frames of one decoder."""

from dataclasses import replace
from fractions import Fraction

import av
import pytest

from tests.fakes.nvdec import FakeNvdecPool
from tests.support import awkward
from tests.support.awkward import Case, Video
from tests.support.awkward_cases import CASES, OPEN_HEVC
from tests.support.reading import (
    at_rate,
    clip,
    described,
    in_parallel,
    opened,
    read_all,
    read_some,
    resume_points,
    sampled_by,
)
from videoinfer import devices
from videoinfer.config import Sampling
from videoinfer.media.decode import video_reader
from videoinfer.media.decode.hardware.nvdec import NvdecPool

READABLE = [name for name, case in CASES.items() if case.status in ("ok", "partial")]
SMALL = Video(size=(160, 160), frames=200, gop=20)
HEVC = replace(SMALL, codec="libx265")
REGULAR = {
    "a.mp4": SMALL,
    "a.mkv": replace(SMALL, container="matroska"),
    "a.ts": replace(SMALL, container="mpegts"),
    "trimmed.mp4": replace(SMALL, start=Fraction(-1, 5)),
    "hevc.mp4": HEVC,
    "open_hevc.ts": replace(HEVC, container="mpegts", encoder_options=OPEN_HEVC.encoder_options),
}

pytestmark = pytest.mark.usefixtures("short_gops")


@pytest.fixture(scope="module")
def regular(tmp_path_factory):
    folder = tmp_path_factory.mktemp("regular")
    return {
        name: awkward.write(Case(name, "regular", [video]), folder)
        for name, video in REGULAR.items()
    }


@pytest.mark.parametrize("name", READABLE)
def test_no_gop_splitting_changes_an_awkward_clip(name, monkeypatch):
    path = clip(name)
    frames, fault = read_all(path)
    pool = FakeNvdecPool()
    whole = dict(enumerate(frames)), len(frames), fault
    assert read_some(path, in_parallel(), hardware=pool) == whole
    sampled = at_rate(frames, 4), len(frames), fault
    if "stamps" not in name and "outlier" not in name:
        assert read_some(path, sampled_by(Sampling(4)), threads=3) == sampled
    for sampling in Sampling(4), Sampling(None):
        with monkeypatch.context() as patch:
            patch.setattr(video_reader, "SPLIT_CODECS", ())
            plainly = read_some(path, sampled_by(sampling))
        assert plainly[0].items() <= whole[0].items() and 0 in plainly[0]
        assert read_some(path, sampled_by(sampling)) == plainly
        assert read_some(path, in_parallel(sampling), hardware=pool) == plainly
    assert pool.lent == 0


@pytest.mark.parametrize("name", REGULAR)
def test_a_regular_file_is_shared_among_decoders(regular, name):
    frames, _ = read_all(regular[name])
    hints, pool = in_parallel(), FakeNvdecPool()
    assert read_some(regular[name], hints, hardware=pool)[0] == dict(enumerate(frames))
    assert (hints.stats.max_decoders, hints.stats.sequential_reason) == (4, None)
    assert pool.packets < 1.15 * len(frames)


@pytest.mark.parametrize("name", REGULAR)
@pytest.mark.parametrize(("fps", "max_packets"), [(None, 50), (0.3, 60), (5, 165)])
def test_frames_that_are_not_needed_are_not_decoded(regular, name, fps, max_packets):
    frames, _ = read_all(regular[name])
    hints, pool = sampled_by(Sampling(fps)), FakeNvdecPool()
    taken, count, _ = read_some(regular[name], hints, hardware=pool)
    if fps:
        assert taken == at_rate(frames, fps)
    else:
        with av.open(regular[name]) as file:
            keys = [n for n, frame in enumerate(file.decode(video=0)) if frame.key_frame]
        assert taken == {number: frames[number] for number in (0, *keys)}
    assert (count, hints.stats.sequential_reason) == (len(frames), None)
    assert pool.packets <= max_packets


@pytest.mark.parametrize("name", ["a.mp4", "open_hevc.ts"])
@pytest.mark.parametrize("sampling", [None, Sampling(3), Sampling(None)])
def test_resume_points_hold_among_split_gops(regular, name, sampling):
    path = regular[name]
    expected, count, _ = read_some(path, sampled_by(sampling))
    marks = resume_points(path, hints=in_parallel(sampling), hardware=FakeNvdecPool())
    for first in (1, 19, 20, 21, 59, 117, count - 1, count):
        hints = in_parallel(sampling)
        rest = read_some(path, hints, hardware=FakeNvdecPool(), start=marks[first])
        assert rest == ({n: frame for n, frame in expected.items() if n >= first}, count, None)
        assert hints.stats.sequential_reason is None


def test_decoders_come_and_go_in_mid_file(regular):
    path, hints, frames = regular["open_hevc.ts"], in_parallel(decoders=1), []
    with opened(path, hints=hints, hardware=FakeNvdecPool()) as reader:
        for read in iter(reader.read, None):
            frames.append(described(read))
            hints.decoders = {30: 2, 70: 1, 130: 3}.get(len(frames), hints.decoders)
    assert frames == read_all(path)[0]
    assert hints.stats.max_decoders > 1 and hints.stats.sequential_reason is None


@pytest.mark.parametrize(("ahead_frames", "decoders"), [(39, 1), (45, 2), (65, 3)])
def test_memory_bounds_the_decoders(regular, ahead_frames, decoders):
    hints = in_parallel(ahead_frames=ahead_frames)
    assert read_some(regular["a.mp4"], hints, hardware=FakeNvdecPool())[1] == 200
    assert hints.stats.max_decoders == decoders


def test_a_refused_decoder_leaves_the_file_to_the_first(regular):
    pool, hints = FakeNvdecPool(), in_parallel()
    original, failure = pool._open, pool.refusal("a second decoder")

    def only_one(wanted):
        if pool.lent > 1:
            raise failure
        return original(wanted)

    pool._open = only_one
    taken, *_ = read_some(regular["a.mp4"], hints, hardware=pool)
    assert list(taken.values()) == read_all(regular["a.mp4"])[0]
    assert "no further decoder" in hints.stats.sequential_reason and pool.lent == 0


def test_a_further_decoder_that_turns_to_software_leaves_the_file_to_the_first(regular):
    pool, hints = FakeNvdecPool(), in_parallel()
    original = pool._open

    def short_of_memory(wanted):
        decoder = original(wanted)
        vars(decoder)["is_hardware"] = pool.lent == 1
        return decoder

    pool._open, pool.decoded = short_of_memory, lambda decoder, frame: decoder.is_hardware
    with opened(regular["a.mp4"], hints=hints, hardware=pool) as reader:
        assert list(map(described, iter(reader.read, None))) == read_all(regular["a.mp4"])[0]
        assert reader.decoder == "nvdec"
    assert "no further decoder" in hints.stats.sequential_reason and pool.lent == 0


@pytest.mark.parametrize(("decoders", "lent"), [(2, 3), (1, 1)])
def test_decoders_are_given_back_when_the_share_falls(regular, decoders, lent):
    pool, hints = FakeNvdecPool(), in_parallel()
    with opened(regular["a.mp4"], hints=hints, hardware=pool) as reader:
        reader.read()
        assert hints.stats.max_decoders == 4
        hints.decoders = decoders
        for _ in range(130):
            reader.read()
        assert pool.lent == lent


def test_a_decoder_s_own_surfaces_count_although_few_frames_are_wanted(regular):
    hints = in_parallel(Sampling(1), ahead_frames=45)
    read_some(regular["a.mp4"], hints, hardware=FakeNvdecPool())
    assert hints.stats.max_decoders == 2


def test_hardware_that_fails_in_a_gop_hands_over_to_software(regular):
    pool = FakeNvdecPool(fails_after=130)
    taken, *_ = read_some(regular["a.mp4"], in_parallel(), hardware=pool)
    assert list(taken.values()) == read_all(regular["a.mp4"])[0] and pool.lent == 0


def test_closing_in_mid_file_frees_every_decoder(regular):
    pool = FakeNvdecPool()
    with opened(regular["a.mp4"], hints=in_parallel(), hardware=pool) as reader:
        reader.read()
        assert pool.lent > 1
    assert pool.lent == 0


def test_gops_on_nvdec(cuda, regular, subtests):
    device = devices.open_device(cuda["device"])
    pool = NvdecPool(device.index, capacity=2)

    def fetched(path, hints):
        with opened(path, hints=hints, hardware=pool) as reader:
            reads = enumerate(iter(reader.read, None))
            frames = {n: described((t, device.fetch(p))) for n, (t, p) in reads if p}
            assert reader.decoder == "nvdec"
        return frames

    with device.activate():
        for name, path in regular.items():
            with subtests.test(name):
                whole = fetched(path, None)
                hints = in_parallel(device=device)
                assert fetched(path, hints) == whole
                assert (hints.stats.max_decoders, hints.stats.sequential_reason) == (4, None)
                assert fetched(path, sampled_by(Sampling(3))) == at_rate(list(whole.values()), 3)
        pool.close()
