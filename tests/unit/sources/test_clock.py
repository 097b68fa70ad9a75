"""Start times from paths and metadata, and summer time."""

import os
import sys
from datetime import datetime

import pytest
from PIL import Image

from tests.support.recordings import write
from videoinfer.config import RunConfig
from videoinfer.errors import SettingsError, SourceError
from videoinfer.media.decode.file_headers import HEADER_READERS, HeaderProcess, creation_time
from videoinfer.sources.discovery import find_sources
from videoinfer.sources.joining import arrange
from videoinfer.sources.start_times import HeaderReaders

PATTERN = "%Y%m%d_%H%M%S"


def starts(folder, names, clock=PATTERN, timezone="Europe/Berlin", seconds=None):
    """As UTC, for empty files that claim to be so many seconds long."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if not (folder / name).exists():
            (folder / name).touch()
    headers = HeaderReaders(creation_time, lambda path: seconds)
    config = RunConfig(clock=clock, timezone=timezone)
    found = {s.name: s.start_time for s in arrange(find_sources([folder]), config, headers)}
    return [found[name] for name in names]


def utc(*times, day="2024-10-27"):
    return [datetime.fromisoformat(f"{day}T{time}Z").timestamp() for time in times]


@pytest.mark.parametrize(
    ("name", "pattern", "expected"),
    [
        ("cam7_20240501_120000.mp4", PATTERN, "10:00:00"),
        ("20230101_000000/PXL_20240501_120000987.mp4", PATTERN, "10:00:00"),
        ("ch01_20240501120000_20240501121500.mp4", "%Y%m%d%H%M%S", "10:00:00"),
        ("2024/05/01/120000.mp4", "%Y/%m/%d/%H%M%S", "10:00:00"),
        ("2024-05-01/12/yard/00.07.mp4", "%F/%H/*/%M.%S", "10:00:07"),
        ("20240501T120000Z.mp4", "%Y%m%dT%H%M%SZ", "12:00:00"),
        ("20240501T120000Z.mp4", "%Y%m%dT%H%M%S%z", "12:00:00"),
        ("20240501T120000-0430.mp4", "%Y%m%dT%H%M%S%z", "16:30:00"),
        ("1 May 24 (1.05.09.25 PM).mp4", "%d %b %y (%I.%M.%S.%f %p)", "11:05:09.25"),
        ("rec-1714564800.mp4", "%s", "12:00:00"),
    ],
)
def test_a_pattern_is_found_in_the_path(name, pattern, expected, tmp_path):
    assert starts(tmp_path, [name], pattern) == utc(expected, day="2024-05-01")


def test_without_a_zone_times_are_utc_whatever_the_machines(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    assert starts(tmp_path, ["20241027_023000.mp4"], timezone=None) == utc("02:30")
    assert "give --timezone" in caplog.text


@pytest.mark.parametrize(
    ("name", "options", "error", "said"),
    [
        ("clip.mp4", {}, SourceError, "clip.mp4 has no time that matches"),
        ("20240231_120000.mp4", {}, SourceError, "has no time that matches"),
        ("20240331_023000.mp4", {}, SourceError, "does not exist in Europe/Berlin"),
        ("20241027_023000.mp4", {}, SourceError, "comes twice in Europe/Berlin"),
        ("a.mp4", {"clock": "%H%M%S"}, SettingsError, "lacks a year"),
        ("a.mp4", {"clock": "Metadata"}, SettingsError, "or `metadata`"),
        ("a.mp4", {"clock": "%F %Q"}, SettingsError, "has %Q"),
        ("a.mp4", {"clock": "%F %I%M"}, SettingsError, "without %p"),
        ("a.mp4", {"timezone": "berlin"}, SettingsError, "did you mean Europe/Berlin"),
        ("a.mp4", {"timezone": "localtime"}, SettingsError, "no time zone"),
    ],
)
def test_a_time_in_doubt_is_refused_with_its_cause(name, options, error, said, tmp_path):
    with pytest.raises(error, match=said):
        starts(tmp_path, [name], **options)


@pytest.mark.parametrize(
    ("times", "seconds", "expected"),
    [
        # Each file begins where another ends.
        ("013500 020001 022500 025000 021500 024000", 1500, "- 00:00:01 00:25 00:50 01:15 01:40"),
        ("022000 024000 030000", 1200, "01:20 01:40 02:00"),
        ("013000 020000 023000", 1800, "- 00:00 00:30"),
        ("025500 020500", 600, "00:55 01:05"),
        # Or soon after.
        ("025920 025950 020020 020110", 30, "00:59:20 00:59:50 01:00:20 01:01:10"),
        ("025950 020020", 6, "00:59:50 01:00:20"),
        # A counter, and an ending for a name that was taken.
        ("021000_1 024000_2 021000_3 023000_4", None, "00:10 00:40 01:10 01:30"),
        ("013000 020000 023000 020000_1 023000_1", None, "- 00:00 00:30 01:00 01:30"),
    ],
)
def test_neighbours_settle_the_repeated_hour(times, seconds, expected, tmp_path):
    found = starts(tmp_path, [f"20241027_{time}.mp4" for time in times.split()], seconds=seconds)
    for own, time in zip(found, expected.split(), strict=True):
        assert time == "-" or [own] == utc(time)


@pytest.mark.parametrize("times", ["013000 020000 023000 030000", "020000 023000"])
def test_one_hour_of_files_may_be_either_of_the_two(times, tmp_path):
    with pytest.raises(SourceError, match=r"and 1 more.*comes twice"):
        starts(tmp_path, [f"20241027_{time}.mp4" for time in times.split()], seconds=1800)


def test_a_file_that_fits_both_hours_is_settled_only_by_when_it_was_written(tmp_path):
    names = [f"20241027_0{hour}0000.mp4" for hour in (1, 2, 3)]
    with pytest.raises(SourceError, match="comes twice"):
        starts(tmp_path, names, seconds=3600)
    os.utime(tmp_path / names[1], (0, *utc("02:00:01")))
    assert starts(tmp_path, names, seconds=3600)[1:] == utc("01:00", "02:00")


def test_metadata_of_videos_and_photographs(tmp_path):
    write(tmp_path / "a.mp4", [0], created="2024-10-27T00:30:00Z")
    write(tmp_path / "b.mkv", [0], created="2024-10-27T01:30:00.25Z")
    exif = Image.Exif()
    exif.get_ifd(0x8769)[0x9003] = "2024:10:27 12:00:00"
    Image.new("RGB", (16, 16)).save(tmp_path / "c.jpg", exif=exif)
    found = starts(tmp_path, ["a.mp4", "b.mkv", "c.jpg", "empty.mp4"], "metadata")
    assert found == [*utc("00:30", "01:30:00.25", "11:00"), None]
    assert HEADER_READERS.length(write(tmp_path / "d.mp4", range(12))) == pytest.approx(1.2)


@pytest.mark.parametrize(
    ("created", "said"),
    [(None, "has no creation time"), ("1970-01-01T00:02:00Z", "cannot be right")],
)
def test_metadata_that_is_absent_or_bogus(created, said, tmp_path):
    write(tmp_path / "a.mp4", [0], created=created)
    with pytest.raises(SourceError, match=f"a.mp4 .*{said}"):
        starts(tmp_path, ["a.mp4"], "metadata")


def test_a_file_that_ends_the_reader_of_headers_is_only_unreadable(tmp_path):
    process = HeaderProcess()
    with process as headers:
        assert process.call(sys.exit, tmp_path) is None
        assert headers.length(write(tmp_path / "a.mp4", range(12))) == pytest.approx(1.2)
        with pytest.raises(SourceError, match="has no creation time"):
            headers.start(tmp_path / "a.mp4")
