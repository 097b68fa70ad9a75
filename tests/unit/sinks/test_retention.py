"""--keep and --max-disk over made-up folders, and what a disk with little room gives up."""

import errno
import os
import shutil
import time
from datetime import UTC
from types import SimpleNamespace

import pytest

from tests.support.live_folders import CROSS, line, put, records_file, running, segment
from tests.support.stored_entries import entries_in, indexed, thumbnails_in_index
from videoinfer.config import RunConfig
from videoinfer.retrieval.hit import Hit
from videoinfer.sinks.disk_space import DiskState, DiskUsage
from videoinfer.sinks.history import CameraHistory, load_history, store_history, with_absent_cameras
from videoinfer.sinks.live_files import LiveFiles, bytes_on_disk
from videoinfer.sinks.output_dir import OutputDir
from videoinfer.sinks.retention import Retention
from videoinfer.sinks.rotation import Rotation
from videoinfer.sources.names import utc_stamp
from videoinfer.sources.spec import Part, SourceSpec
from videoinfer.stats import RunSummary
from videoinfer.tools.search.page import Query, write_page
from videoinfer.util.open_files import lock_while_open
from videoinfer.util.sweep import Sweep

HOUR, DAY = 3600, 86_400
NOW = int(time.time())
OLD = NOW - 30 * DAY
INPUTS = f"clips/{utc_stamp(OLD)}-99.mp4", f"crops/{utc_stamp(OLD)}-99-1.jpg"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def tidy(out, file_sources=(), sources=(), **limits):
    folder = OutputDir(out)
    folder.file_sources = file_sources
    retention = Retention(folder, RunConfig(out=out, **limits), lambda: sources)
    while retention.step():
        pass
    return retention


def left(folder):
    paths = (path for path in folder.rglob("*") if path.is_symlink() or path.is_file())
    return {path for path in paths if path.parent.name != "cameras"}


@pytest.mark.parametrize("limits", [{"keep": "7d"}, {"max_disk": "1k"}], ids=["keep", "max_disk"])
def test_only_live_sources_output_is_deleted(out, tmp_path, limits):
    ours = [*segment(out, "a", OLD), *segment(out, "gate/north [1]", OLD)]
    stamps = [utc_stamp(OLD + n) for n in range(10)]
    ours += [
        put(out / f"a.{stamps[1]}.jsonl", b'{"source":"a","fra', OLD),
        put(out / f"a.{stamps[2]}.jsonl", bytes(9), OLD),
        put(out / f"a.{stamps[9]}.jsonl", b"damaged\n", OLD),
        put(out / f"a.{stamps[2]}.parquet.part", b"PAR1", OLD),
    ]
    for path in ours[:5]:
        for copy in (out / "backup", out / ".videoinfer", tmp_path):
            put(copy / path.relative_to(out), path.read_bytes(), OLD)
        put(path.with_stem(f"{path.stem} (copy)"), path.read_bytes(), OLD)
        put(out / f"my {path.relative_to(out)}", path.read_bytes(), OLD)
    # File jobs whose sources are named like segments: in the ledger, finished, and unfinished.
    for stem in (f"a.{stamp}" for stamp in stamps[3:6]):
        put(out / f"{stem}.annotated.mp4", b"video", OLD)
    put(out / f"a.{stamps[4]}.jsonl", line(f"a.{stamps[4]}", OLD), OLD)
    put(out / f"a.{stamps[5]}.jsonl.part", b"", OLD)
    for name in ("a.jsonl", "a.crops/12-7.jpg", "a.clips/12.mp4", f"c.{stamps[6]}.jsonl"):
        put(out / name, b"notes", OLD)
    # Another server's folder, with a camera of the same name.
    segment(out / "north", "a", OLD)
    running(out / "north", "a", None)
    # The run's own inputs.
    clip, still = (put(out / f"a.{end}", b"input", OLD) for end in INPUTS)
    inputs = SourceSpec("c", clip), SourceSpec("s", still.parent, parts=(Part(still.name),))
    (out / f"a.{stamps[7]}.annotated.mp4").symlink_to(tmp_path / ours[2].name)
    (out / "b.crops").symlink_to(tmp_path / "a.crops")
    (out / "linked").symlink_to(tmp_path)
    for camera in ("b", "linked/a", "../a"):
        running(out, camera, None)
    with put(out / f"a.{stamps[8]}.annotated.mp4", b"open", OLD).open("ab") as recording:
        lock_while_open(recording)
        everything = left(tmp_path)
        assert tidy(out).kept_bytes is None and left(tmp_path) == everything
        tidy(out, {f"a.{stamps[3]}"}, inputs, **limits)
    assert everything - left(tmp_path) == set(ours)


@pytest.mark.parametrize("is_copied", [False, True], ids=["written", "copied"])
def test_keep_goes_by_the_end_of_a_file(out, is_copied):
    old = [*segment(out, "removed", OLD), records_file(out, "a", NOW - 4 * HOUR, CROSS)]
    start = NOW - 3 * HOUR
    path = out / f"a.{utc_stamp(start)}.jsonl"
    put(path, line("a", start) + line("a", NOW - HOUR), NOW - HOUR)
    for file in [*old, path] if is_copied else ():
        os.utime(file, (NOW - 5, NOW - 5))
    tidy(out, keep="2h")
    assert left(out) == {path}


@pytest.mark.parametrize("changed", ["names", "times"])
def test_either_an_old_name_or_an_old_time_makes_a_file_old(out, changed):
    recent = segment(out, "a", NOW - 60)
    for path in segment(out, "a", NOW - 120):
        if changed == "names":
            path.rename(str(path).replace(utc_stamp(NOW - 120), utc_stamp(NOW - 8 * DAY)))
        else:
            os.utime(path, (NOW - 8 * DAY, NOW - 8 * DAY))
    tidy(out, keep="7d")
    assert left(out) == set(recent)


def test_a_file_server_whose_clock_is_behind_makes_no_file_old(out, monkeypatch):
    paths = segment(out, "a", ahead := NOW + DAY)
    for path in paths:
        os.utime(path)
    monkeypatch.setattr(time, "time", lambda: ahead + 60)
    tidy(out, keep="1h")
    assert left(out) == set(paths)


def test_a_backlog_of_crops_is_listed_once(out, monkeypatch):
    monkeypatch.setattr("videoinfer.sinks.retention._MIN_REMEMBERED", 2)
    running(out, "a", None)
    for second in range(100):
        put(out / f"a.crops/{utc_stamp(OLD + second)}-0-1.jpg", b"", OLD + second)
    scans, scan = [], LiveFiles.scan
    monkeypatch.setattr(LiveFiles, "scan", lambda *given: scans.append(given[1]) or scan(*given))
    monkeypatch.setattr("videoinfer.sinks.retention._SWEEP_SECONDS", 600)
    assert tidy(out, keep="1d").kept_bytes == 0 and not left(out) and scans.count("crops") == 1


def test_a_file_system_without_locks_is_warned_of(out, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    path = records_file(out, "a", OLD)
    monkeypatch.setattr("fcntl.flock", refuse)
    retention = tidy(out, keep="1d")
    assert path.exists() and "without file locks" in retention.warnings[-1]
    assert caplog.text.count(retention.warnings[-1]) == 1
    path.unlink()
    retention.step()
    assert not retention.deleter.failure


def test_max_disk_deletes_the_oldest_of_all_and_no_more(out, monkeypatch):
    # So that it takes many sweeps.
    monkeypatch.setattr("videoinfer.sinks.retention._MIN_REMEMBERED", 8)
    hours = [segment(out, "ab"[n % 2], OLD + n * HOUR, 2**16) for n in range(30)]
    put(out / "theirs.mp4", bytes(2**22), OLD)
    newest = [path for hour in hours[-7:] for path in hour]
    size = sum(max(path.stat().st_size, path.stat().st_blocks * 512) for path in newest)
    retention = tidy(out, max_disk=f"{size / 1000}k")
    assert left(out) == {*newest, out / "theirs.mp4"}
    assert (retention.kept_bytes, retention.deleter.deleted_bytes) == (size, size // 7 * 23)


def test_entries_go_with_their_thumbnails_once_their_tracks_are_old(out):
    running(out, "a", None)
    ended, in_view = indexed(out, "a", OLD, OLD + 9), indexed(out, "a", OLD + 1, NOW - 60)
    recent, of_file = indexed(out, "a", NOW - 90, NOW - 80), indexed(out, "a", OLD, OLD, live=False)
    # Copied, without its thumbnail, and a thumbnail that a crash left without an entry.
    os.utime(indexed(out, "a", OLD + 2, OLD + 9), (NOW - 60, NOW - 60))
    indexed(out, "a", OLD + 3, OLD + 9).unlink()
    put(ended.with_name(f"{utc_stamp(OLD)}-5-scene-0123abcd.jpg"), b"", OLD)
    own = put(ended.with_stem(f"{ended.stem} (copy)"), b"", OLD)
    tidy(out, keep="7d").close()
    assert thumbnails_in_index(out) == {in_view, recent, of_file}
    assert set(ended.parent.iterdir()) == {in_view, recent, of_file, own}


@pytest.mark.parametrize("end, is_live", [(OLD, True), (NOW - 60, True), (OLD, False)])
def test_the_page_of_a_search_goes_with_its_oldest_hit(out, end, is_live):
    running(out, "a", None)
    indexed(out, "a", NOW - 90, NOW - 80)
    indexed(out, "a", end - 1, end, live=is_live)
    hits = [Hit._of(entry, 1, "made-up") for entry, _ in entries_in(out)["made-up"]]
    page = write_page(out, Query("a car", None, {}), hits, [None, None], [], UTC)
    tidy(out, keep="7d").close()
    assert page.exists() == (end != OLD or not is_live)


def test_the_index_counts_towards_max_disk(out):
    def size():
        files = [*out.glob("a.*/*"), *out.glob(".videoinfer/index/*")]
        return sum(bytes_on_disk(path.stat()) for path in files)

    running(out, "a", None)
    paths = [indexed(out, "a", OLD - n, OLD + n, length=2048) for n in range(60)]
    limit = size() // 2
    retention = tidy(out, max_disk=f"{limit * 3 / 1000}k")
    # The sweep has seen it as the oldest, and then its track is stored again.
    indexed(out, "a", OLD, NOW - 60, length=2048)
    retention._max_bytes = limit
    while retention.step():
        pass
    retention.close()
    kept = thumbnails_in_index(out)
    assert kept == set(out.glob("a.*/*")) == {paths[0], *paths[1 - len(kept) :]}
    assert 0.9 * limit < size() < 1.1 * limit


def test_totals_outlast_a_crashs_records_and_those_with_no_history(out):
    def totals():
        summary = with_absent_cameras(folder, RunSummary(sources={}))
        return {
            name: (own.lines["gate"]["in"], own.frames) for name, own in summary.sources.items()
        }

    folder = OutputDir(out)
    for hour in range(3):
        records_file(out, "first release", OLD + hour * HOUR, CROSS, CROSS)
    running(out, "crashed", records_file(out, "crashed", OLD, CROSS, CROSS, CROSS))
    ids = [load_history(folder, name).next_id for name in ("first release", "crashed")]
    tidy(out, keep="1d")
    assert not left(out) and totals() == {"first release": (6, 6), "crashed": (3, 3)}
    assert [load_history(folder, name).next_id for name in ("first release", "crashed")] == ids


def test_totals_outlast_a_disk_so_full_that_records_must_go_first(out, monkeypatch):
    def write_if_room(path, content):
        if large.exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        path.write_bytes(content)

    small = records_file(out, "a", OLD, CROSS)
    large = records_file(out, "a", OLD + HOUR, *[CROSS] * 500)
    monkeypatch.setattr("videoinfer.sinks.history.write_atomically", write_if_room)
    monkeypatch.setattr("videoinfer.sinks.disk_space.disk_usage", lambda _: DiskUsage(10**8, 0))
    Retention(OutputDir(out), RunConfig(out=out, keep="1d")).make_room()
    assert left(out) == {small}
    assert load_history(OutputDir(out), "a").totals["line"]["gate"].counts["in"] == 501


def test_a_history_is_stored_on_a_full_disk(out, monkeypatch):
    def no_room(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    running(out, "a", None)
    monkeypatch.setattr("videoinfer.sinks.history.write_atomically", no_room)
    for next_id in (10**8, 5):
        store_history(OutputDir(out), "a", CameraHistory(next_id), None, 0, True)
        assert load_history(OutputDir(out), "a").next_id == next_id


def test_records_stay_while_their_history_is_damaged(out, caplog):
    running(out, "a", path := records_file(out, "a", OLD, CROSS))
    next(out.glob(".videoinfer/cameras/*")).write_text("{")
    tidy(out, keep="1d")
    assert path.exists() and "is damaged" in caplog.text


def test_what_a_user_has_deleted_makes_room(out):
    records_file(out, "a", OLD + DAY)
    crops = [put(out / f"a.crops/{utc_stamp(OLD)}-{n}-1.jpg", bytes(2**16), OLD) for n in range(9)]
    retention = tidy(out, max_disk="700k")
    shutil.rmtree(crops[0].parent)
    video = put(out / f"a.{utc_stamp(OLD + DAY)}.annotated.mp4", bytes(2**19), OLD + DAY)
    # The crops are not swept again.
    retention._inventories[0].sweep.hurry()
    retention.step()
    assert video.exists() and 2**19 < retention.kept_bytes <= 700_000


def test_a_sweep_rests_in_proportion_to_its_cost(monkeypatch):
    def steps():
        for _ in range(100):
            clock[0] += 0.01
            yield

    clock = [0.0]
    fake = SimpleNamespace(monotonic=lambda: clock[0], thread_time=lambda: clock[0])
    monkeypatch.setattr("videoinfer.util.sweep.time", fake)
    sweep = Sweep(steps, 0.5)
    assert sum(iter(sweep.advance, False)) > 10
    clock[0] += 59
    assert not sweep.advance()
    clock[0] += 2
    assert sweep.advance()


def test_files_are_short_beside_the_limits(out):
    def periods(**limits):
        rotation = Rotation(RunConfig(out=out, **limits))
        return {rotation.period(second) for second in range(HOUR, 2 * HOUR)}

    assert periods() == periods(keep="7d") == {range(HOUR, 2 * HOUR)}
    assert len(periods(keep="5s")) == HOUR
    odd = periods(keep="85m")
    assert max(map(len, odd)) <= 510 and sum(map(len, odd)) == HOUR
    for camera in "abcd":
        running(out, camera, None)
    rotation = Rotation(RunConfig(out=out, max_disk="64M"))
    assert rotation.is_too_large(1_000_001) and not rotation.is_too_large(1_000_000)


@pytest.mark.parametrize(
    ("total", "warned", "no_video"), [(100e6, 25e6, 15e6), (500e9, 25e9, 3e9), (10e12, 500e9, 60e9)]
)
def test_video_is_given_up_first_and_taken_up_with_room_to_spare(total, warned, no_video):
    def shortages(*free_bytes):
        state = DiskState()
        for free in free_bytes:
            state = state.after(DiskUsage(int(total), int(free)))
        assert bool(state.warning) == bool(state.shortages)
        return state.shortages

    assert shortages(warned * 1.01) == () and shortages(warned * 0.99) == ("warning",)
    assert [shortages(no_video * share)[1:] for share in (1.01, 0.99, 0.6, 0.3)] == [
        (),
        ("recordings",),
        ("recordings", "clips"),
        ("recordings", "clips", "crops"),
    ]
    assert shortages(0, no_video * 1.1)[1:] == ("recordings",)
    assert shortages(0, no_video * 1.2)[1:] == ()


def test_a_disk_can_run_out_of_inodes():
    state = DiskState().after(DiskUsage(10**12, 10**11, 1_000_000, 500))
    assert "crops" in state.shortages and "500 of 1,000,000 inodes" in state.warning
