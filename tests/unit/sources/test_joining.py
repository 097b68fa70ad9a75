"""Which files become one source, and in which order."""

import pytest

from tests.support.recordings import write
from videoinfer.config import RunConfig
from videoinfer.errors import SettingsError, SourceError
from videoinfer.media.decode.file_headers import HEADER_READERS
from videoinfer.sources.discovery import find_sources
from videoinfer.sources.joining import arrange
from videoinfer.sources.source_list import SourceRow

PATTERN = "%Y%m%d_%H%M%S"


def joined(folder, names, given=None, pace=None, **options):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    found = find_sources(given or [folder], pace=pace)
    sources = arrange(found, RunConfig(join=True, **options), HEADER_READERS)
    return {source.name: " ".join(part.name for part in source.parts) for source in sources}


def test_each_folder_is_a_source_without_the_pictures_beside_it(tmp_path):
    names = "p10.mp4 p9.mp4 p9.jpg a/b/1.png a/b/cover.png a/b/0.png photos/cat.jpg photos/dog.jpg"
    assert joined(tmp_path / "site", names) == {
        "site": "p9.mp4 p10.mp4",
        "a/b": "0.png 1.png",
        "photos/cat.jpg": "",
        "photos/dog.jpg": "",
    }


def test_rows_and_files_that_are_given_one_by_one(tmp_path):
    given = [
        SourceRow(tmp_path / "a", "north", {"zone": "1"}),
        SourceRow(tmp_path / "b/x3.mp4", "alone", {}),
        *(tmp_path / "b" / name for name in ("x2.mp4", "x1.mp4")),
        "rtsp://192.0.2.7/live",
    ]
    found = joined(tmp_path, "a/1.mp4 a/old/1.mp4 b/x1.mp4 b/x2.mp4 b/x3.mp4 b/y1.mp4", given)
    assert list(found.items())[:4] == [
        ("north", "1.mp4"),
        ("north/old", "1.mp4"),
        ("alone", ""),
        ("b", "x1.mp4 x2.mp4"),
    ]
    assert len(found) == 5


@pytest.mark.parametrize(
    ("names", "options"),
    [
        ("a.mp4 b.mp4 c.mp4", {}),
        ("rec.mp4 rec_1.mp4 rec_2.mp4", {}),
        ("GH010123.mp4 GH020123.mp4 GH030123.mp4", {}),
        ("GOPR0001.MP4 GP010001.MP4 GP020001.MP4 GOPR0002.MP4 GP010002.MP4", {}),
        ("GH010001.MP4 GH020001.MP4 GH010002.MP4 GH020002.MP4", {}),
        ("DJI_0001_001.MP4 DJI_0001_002.MP4 DJI_0002_001.MP4", {}),
        ("20240501_1.mp4 20240501_2.mp4 20240502_1.mp4 20240502_2.mp4", {}),
        ("20240501_1.mp4 20240501_2.mp4 20240502_1.mp4", {"clock": "%Y%m%d"}),
        ("2405/01_2300.mp4 2405/01_2330.mp4 2405/02_0000.mp4", {"clock": "%y%m/%d_%H%M"}),
        ("12-00.mp4 12-30.mp4 13-00.mp4 13-30.mp4", {}),
        ("cam_000.png cam_001.png cam_002.png", {}),
        ("cam_31-01-2024_2350.mp4 cam_01-02-2024_0000.mp4", {"clock": "%d-%m-%Y_%H%M"}),
        ("20240501_120000_a1.ts 20240501_120100_f0.ts 20240501_120200_9a.ts", {"clock": PATTERN}),
        ("cam1_001_720p.mp4 cam1_002_720p.mp4", {}),
        ("2024-05-01_23-45-00.mp4 2024-05-02_00-00-00.mp4 2024-05-02_00-15-00.mp4", {}),
        (
            "20240501_120000_part1.ts 20240501_120000_part2.ts 20240501_130000_part1.ts",
            {"clock": PATTERN},
        ),
        ("20240501_120000_001.ts 20240501_120000_002.ts", {"clock": PATTERN}),
        ("31012024_235000.mp4 01022024_000000.mp4", {"clock": "%d%m%Y_%H%M%S"}),
        ("20240501_120000/2.mp4 20240501_120000/10.mp4", {"clock": PATTERN}),
        ("20240501_120000_1.jpg 20240501_120000_2.jpg 20240501_120001_1.jpg", {"clock": PATTERN}),
        (
            "20240501_120000_N.ts 20240501_120100_E.ts 20240501_120200_N.ts",
            {"clock": PATTERN},
        ),
        (
            "20241027_013000.ts 20241027_020000.ts 20241027_023000.ts 20241027_020000_1.ts "
            "20241027_023000_1.ts 20241027_030000.ts",
            {"clock": PATTERN, "timezone": "Europe/Berlin"},
        ),
    ],
)
def test_one_cameras_files_are_put_in_order(names, options, tmp_path):
    [order] = joined(tmp_path, names, **options).values()
    assert order.split() == [name.rpartition("/")[2] for name in names.split()]


@pytest.mark.parametrize(
    ("names", "clock"),
    [
        ("cam1.mp4 cam2.mp4", None),
        ("north_1.mp4 north_2.mp4 south_1.mp4", None),
        ("north_1.mp4 south_1.mp4", None),
        ("part1.mp4 part2.mp4 whole.mp4", None),
        ("north_20240501_120000.ts south_20240501_130000.ts north_20240501_140000.ts", PATTERN),
        ("01_001.mp4 01_002.mp4 02_001.mp4 02_002.mp4", None),
        ("left_1.png left_2.png right_1.png right_2.png", None),
        ("20240501_120000_101.ts 20240501_120000_201.ts", PATTERN),
        (
            "1_20240501_120000-20240501_120100.ts 2_20240501_120007-20240501_120107.ts "
            "1_20240501_120100-20240501_120200.ts",
            PATTERN,
        ),
        ("1.mp4 1.mkv 2.mp4", None),
        ("20240501_120000_F.mp4 20240501_120000_R.mp4", PATTERN),
        ("20240501_120000_F.mp4 20240501_120000_R.mp4", None),
        ("1_20240501_120000.ts 2_20240501_120007.ts 1_20240501_120100.ts", PATTERN),
        ("1_20240501_120000.ts 2_20240501_120007.ts 1_20240501_120100.ts", None),
    ],
)
def test_several_cameras_in_one_folder_are_refused(names, clock, tmp_path):
    with pytest.raises(SourceError, match=r"cannot be joined: \S+ and \S+ "):
        joined(tmp_path, names, clock=clock)


def test_marked_files_are_one_cameras_only_if_they_follow_each_other(tmp_path):
    names = "FILE20240501_120000.mp4 EMER20240501_120004.mp4 FILE20240501_120008.mp4"
    for name in names.split():
        write(tmp_path / name, range(40))
    assert list(joined(tmp_path, "", clock=PATTERN).values()) == [names]
    write(tmp_path / "REAR20240501_120009.mp4", range(40))
    with pytest.raises(SourceError, match=r"120008.mp4 and REAR\S+ seem to be from different"):
        joined(tmp_path, "", clock=PATTERN)


def test_chapters_may_all_have_the_creation_time_of_the_first(tmp_path):
    names = "GOPR0007.MP4 GP010007.MP4 GP020007.MP4"
    for at, name in enumerate(names.split()):
        write(tmp_path / name, [at], created="2024-05-01T12:00:00Z")
    assert list(joined(tmp_path, "", clock="metadata").values()) == [names]


@pytest.mark.parametrize("clock", [None, PATTERN])
@pytest.mark.parametrize("copy", ["{} (1)", "{} - Copy", "Copy of {}"])
def test_a_copy_is_read_once(copy, clock, tmp_path):
    for stem in ("20240501_120000", "20240501_120100", copy.format("20240501_120000")):
        (tmp_path / f"{stem}.mp4").write_bytes(b"equal")
    [order] = joined(tmp_path, "", clock=clock).values()
    assert order == "20240501_120000.mp4 20240501_120100.mp4"


def test_paced_files_are_not_joined(tmp_path):
    with pytest.raises(SettingsError, match="no --clock or --join"):
        joined(tmp_path, "1.mp4 2.mp4", pace="once")
