"""What is remembered of the command line's sources, and when their list is read again."""

import os
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from videoinfer.server import allowed_files, list_watcher
from videoinfer.server.errors import HttpError
from videoinfer.server.stored_sources import NO_SOURCES, NewSource, StoredSources
from videoinfer.sources.discovery import find_sources
from videoinfer.sources.spec import SourceSpec
from videoinfer.stats import Drawing

LINES = (Drawing(kind="line", name="gate", points=((0, 0), (1, 1))),)
LIST = "url,name\nrtsp://cam/1,one\nrtsp://cam/2,two\nrtsp://cam/3,three\n"


def test_the_newer_of_an_edit_and_a_row_wins():
    def following(stored, *rows):
        content = msgspec.json.encode(stored.following(rows))
        stored = msgspec.json.decode(content, type=StoredSources)
        return stored, stored.wanted({row.name: row for row in rows}).get("a")

    first = SourceSpec("a", "rtsp://old/", {"x": "1", "y": "1", "z": "1"}, named=True)
    edited = NewSource("rtsp://edited/", "a", {"x": 2, "y": "1", "new": True}, LINES)
    stored, absent = following(NO_SOURCES.with_source(edited, first))
    assert absent is None and following(stored, first)[1] == edited

    second = SourceSpec("a", "rtsp://old/", {"x": "3", "y": "3", "z": "1"}, named=True)
    stored, wanted = following(stored, second)
    assert wanted == NewSource("rtsp://edited/", "a", {"x": "3", "y": "3", "new": True}, LINES)
    stored, wanted = following(stored, SourceSpec("a", "rtsp://newer/", first.params, named=True))
    assert wanted.url == "rtsp://newer/"
    expected = NewSource("rtsp://old/", "a", {"x": "1", "y": "1", "new": True}, LINES)
    assert following(stored.without("a", is_given=True), first)[1] == expected


def test_unnamed_sources_keep_their_names():
    stored = NO_SOURCES

    def names(*tokens, reserved=()):
        nonlocal stored
        found = find_sources([f"rtsp://cam/a?token={token}" for token in tokens]).sources
        sources = stored.named(found, reserved)
        stored = stored.following(sources)
        return [source.name for source in sources]

    assert names(1, 2) == ["cam-a", "cam-a~2"]
    assert names(3, 2, 1) == ["cam-a~3", "cam-a~2", "cam-a"]
    assert names(2) == ["cam-a~2"]
    assert names(3, 1, 2) == ["cam-a~3", "cam-a", "cam-a~2"]
    # A new password.
    assert names(3, 1, 4) == ["cam-a~3", "cam-a", "cam-a~2"]
    assert names(5, 3, 1, 4, reserved=["cam-a~4"])[0] == "cam-a~5"


@pytest.fixture
def save(tmp_path, monkeypatch):
    """Saves a list, and lets time pass. Gives the names that the server then has, and its error."""
    path, clock = tmp_path / "list.csv", SimpleNamespace(now=1.0)
    for module in ("videoinfer.server.list_watcher", "videoinfer.util.file_watch"):
        monkeypatch.setattr(f"{module}.time", SimpleNamespace(monotonic=lambda: clock.now))
    path.write_text(LIST)
    watcher = list_watcher.ListWatcher((), path, None, "loop")
    registry = SimpleNamespace(list_fault=None, sources=watcher.listed)
    registry.follow = lambda sources: setattr(registry, "sources", sources)

    def save(text, seconds=10):
        path.unlink(missing_ok=True) if text is None else path.write_text(text)
        for _ in range(round(seconds / 0.3)):
            clock.now += 0.3
            watcher.keep_up(registry)
        return [source.name for source in registry.sources], registry.list_fault

    return save


def test_a_list_that_is_written_slowly_removes_nothing(save):
    for length in range(len(LIST) + 1):
        assert save(LIST[:length], seconds=2)[0] == ["one", "two", "three"]
    assert save(LIST + "rtsp://cam/4,four", seconds=1) == (["one", "two", "three", "four"], None)
    assert save("url,name\nrtsp://cam/1,one") == (["one"], None)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "cannot read"),
        ("", "lists no source"),
        ("url,name\n", "lists no source"),
        ("url,name\nrtsp://cam/1,one\nrtsp://cam/2,tw", "list.csv:3: the list seems cut off"),
        ("url,name\nrtsp://cam/9,nine\nrtsp://ca", "list.csv:3: the list seems cut off"),
        (LIST + "rtsp://cam/4,ONE\n", "list.csv:5: the name"),
        ("url,x\nrtsp://cam/1,1\nrtsp://cam/1,2\n", "list.csv:3: line 2 has"),
    ],
)
def test_a_faulty_list_changes_nothing(save, caplog, text, cause):
    names, error = save(text, seconds=20)
    assert names == ["one", "two", "three"] and cause in error
    assert caplog.text.count(cause) == 1
    assert save(LIST.replace("two", "2")) == (["one", "2", "three"], None)


def test_only_videos_below_the_folder_are_offered(tmp_path, monkeypatch):
    root = tmp_path / "files"
    for name in ["a.mp4", "b/c/d.MKV", "e.jpg", ".f.mp4", "g.txt", "../outside/h.mp4"]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    links = {"in.mp4": "a.mp4", "out.mp4": "../outside/h.mp4", "out": "../outside", "loop": "."}
    for name, target in links.items():
        (root / name).symlink_to(target)
    os.mkfifo(root / "pipe.mp4")
    files = allowed_files.AllowedFiles(root)
    assert files.listing() == ["a.mp4", "b/c/d.MKV", "in.mp4"]
    assert all(files.locate(name).is_file() for name in files.listing())
    monkeypatch.setattr(allowed_files, "MAX_LISTED_FILES", 2)
    assert files.listing() == ["a.mp4", "in.mp4"]
    assert allowed_files.AllowedFiles(None).listing() == []


@pytest.mark.parametrize("url", ["0", "/dev/video0#mjpeg", "/dev/v4l/by-id/../../video0"])
def test_a_client_may_name_a_local_camera_only_below_the_allowed_folder(url, tmp_path):
    for root in (None, tmp_path, Path("/dev/v4l/by-id")):
        with pytest.raises(HttpError, match="--files"):
            allowed_files.AllowedFiles(root).locate(url)
    assert allowed_files.AllowedFiles(Path("/dev")).locate(url).startswith("/dev/video0")
