"""Finding sources below folders, and naming them."""

import json
import os

import pytest

import videoinfer as vi
from videoinfer.sources.discovery import find_sources
from videoinfer.sources.names import check_name
from videoinfer.sources.source_list import SourceRow


def make(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def names_of(*given, out=None):
    return [source.name for source in find_sources(given, out=out).sources]


def passed_over(*given, out=None):
    summary = find_sources(given, out=out).passed_over.summary()
    return {reason: group["examples"] for reason, group in summary.items()}


def test_names_below_folders_and_names_that_collide(tmp_path):
    make(tmp_path, "x/a.mp4", "x/in/B.MOV", "x/._a.mp4", "x/notes.txt", "x/.git/c.mp4")
    make(tmp_path, "y/A.mp4", "z/a.mp4")
    (tmp_path / "x/loop").symlink_to(tmp_path / "x")
    given = [tmp_path / name for name in ["x", "y", "z/a.mp4", "x/a.mp4", "absent.mp4"]]
    assert names_of(*given) == ["a.mp4", "in/B.MOV", "A~2.mp4", "a~3.mp4", "absent.mp4"]


def test_nothing_to_read(tmp_path):
    make(tmp_path, "IMG_1.HEIC")
    with pytest.raises(vi.SourceError, match=r"found no video or image.*HEIC.*JPEG.*IMG_1"):
        find_sources([tmp_path, tmp_path / "absent.mp4"])
    with pytest.raises(vi.VideoInferError, match=r"gopher://") as caught:
        find_sources(["gopher://admin:secret@127.0.0.1/1"])
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    "name",
    [
        "._a.mp4",
        "Thumbs.db",
        "@eaDir/a.mp4/SYNOVIDEO.jpg",
        "$Recycle.Bin/a.mp4",
        "System Volume Information/a.mp4",
        "__MACOSX/a.mp4",
        "GOPR1.THM",
        "GOPR1.LRV",
    ],
)
def test_side_files_are_left_out(tmp_path, name):
    make(tmp_path, "a.MP4", name)
    assert names_of(tmp_path) == ["a.MP4"]
    assert list(passed_over(tmp_path)) == ["hidden or side file"]


def test_what_was_passed_over_is_counted_and_a_few_are_named(tmp_path):
    make(tmp_path, "a.mp4", os.fsdecode(b"0\n\xff.txt"), *(f"{n}.txt" for n in range(1, 9)))
    passed = find_sources([tmp_path]).passed_over
    assert json.loads(json.dumps(passed.summary(), ensure_ascii=False).encode()) == {
        "not a video or image": {"count": 9, "examples": ["0\n\ufffd.txt", "1.txt", "2.txt"]}
    }
    assert passed.line() == (
        "Passed over 9 in all; not a video or image: 9 ('0\\n\ufffd.txt', '1.txt', '2.txt', ...)"
    )
    nothing = find_sources([tmp_path / "a.mp4"]).passed_over
    assert not nothing and nothing.line() == ""


def test_pipes_are_passed_over_and_broken_links_are_left_to_fail(tmp_path):
    os.mkfifo(tmp_path / "pipe.mp4")
    (tmp_path / "gone.mp4").symlink_to("absent")
    (tmp_path / "self.mp4").symlink_to("self.mp4")
    assert names_of(tmp_path) == ["gone.mp4", "self.mp4"]
    assert passed_over(tmp_path) == {"pipe or device": ["pipe.mp4"]}


def test_an_unreadable_folder_is_reported(tmp_path, monkeypatch, caplog):
    make(tmp_path, "a.mp4", "locked/b.mp4", "open/c.mp4")
    scandir = os.scandir

    # Permissions would not stop root.
    def refusing(path):
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    assert names_of(tmp_path) == ["a.mp4", "open/c.mp4"]
    assert passed_over(tmp_path) == {"unreadable folder": ["locked/"]}
    assert "locked: Permission denied" in caplog.text


def test_an_output_folder_inside_the_scan_is_left_out(tmp_path):
    make(tmp_path, "in/a.mp4", "in/out/b.mp4")
    (tmp_path / "link").symlink_to(tmp_path / "in")
    out = tmp_path / "link/out"
    assert names_of(tmp_path / "in", out=out) == ["a.mp4"]
    assert passed_over(tmp_path / "in", out=out) == {"this run's output": ["out/"]}


@pytest.mark.parametrize("out", ["in", "."])
def test_an_output_folder_around_the_scan_hides_only_results(tmp_path, out):
    results = ["a.mp4.annotated.mp4", "a.mp4.jsonl", "deep/b.mp4.jsonl.part"]
    make(tmp_path / "in", "a.mp4", "deep/b.mp4", *results)
    assert names_of(tmp_path / "in", out=tmp_path / out) == ["a.mp4", "deep/b.mp4"]
    assert passed_over(tmp_path / "in", out=tmp_path / out) == {"this run's output": results}


def test_the_results_of_other_jobs_are_left_out(tmp_path):
    make(tmp_path, "old/.videoinfer/x", "old/in/a.mp4.annotated.mp4", "old/in/b.mp4")
    make(tmp_path, "plain/c.annotated.mp4")
    assert names_of(tmp_path) == ["old/in/b.mp4", "plain/c.annotated.mp4"]
    assert names_of(tmp_path / "old/in") == ["b.mp4"]


def test_thumbnails_are_left_out_but_not_other_files_of_such_a_folder(tmp_path):
    ours = "0-7-0123abcd.jpg", "20260101T000000Z-25-scene-0123abcd.jpg"
    make(tmp_path, *(f"a.thumbnails/{name}" for name in (*ours, "1.jpg", "b.mp4")))
    names = names_of(tmp_path)
    assert list(map(check_name, names)) == ["a.thumbnails/1.jpg", "a.thumbnails/b.mp4"]
    assert names_of(tmp_path / "a.thumbnails") == ["1.jpg", "b.mp4"]


def test_a_file_is_read_once_or_once_for_each_name(tmp_path):
    make(tmp_path, "in/a b.mp4")
    (tmp_path / "link").symlink_to(tmp_path / "in")
    file = tmp_path / "in/a b.mp4"
    spellings = [file, tmp_path / "link", tmp_path / "in/../in/a b.mp4", file.as_uri()]
    assert names_of(*spellings) == ["a b.mp4"]
    assert names_of(*spellings, SourceRow(file, "day"), SourceRow(file, "night")) == [
        "day",
        "night",
    ]


def test_urls_are_named_without_their_passwords():
    url = "rtsp://admin:my secret@127.0.0.1/"
    found = find_sources([url + "1", url + "1", SourceRow(url + "2", "gate", {"side": "n"})])
    assert [(source.name, source.location, source.params) for source in found.sources] == [
        ("127.0.0.1-1", "rtsp://admin:my%20secret@127.0.0.1/1", {}),
        ("gate", "rtsp://admin:my%20secret@127.0.0.1/2", {"side": "n"}),
    ]
    assert "secret" not in repr(found)


def test_params_are_never_dropped(tmp_path):
    make(tmp_path, "a.mp4")
    north, south = (SourceRow(tmp_path / "a.mp4", None, {"side": side}) for side in "ns")
    (source,) = find_sources([tmp_path, north, north]).sources
    assert source.params == {"side": "n"}
    with pytest.raises(vi.SettingsError, match=r"a\.mp4 is listed twice with different params"):
        find_sources([north, south])


def test_a_named_folder_and_names_that_were_given_win(tmp_path):
    make(tmp_path, "x/a.mp4", "y/a.mp4", "b.mp4", "c.mp4")
    given = [
        tmp_path / "x",
        SourceRow(tmp_path / "y", "gate", {"side": "n"}),
        SourceRow(tmp_path / "b.mp4", "A.mp4"),
        SourceRow(tmp_path / "c.mp4", "Gate/a.mp4"),
    ]
    assert [(source.name, source.params) for source in find_sources(given).sources] == [
        ("a~2.mp4", {}),
        ("gate/a~2.mp4", {"side": "n"}),
        ("A.mp4", {}),
        ("Gate/a.mp4", {}),
    ]
    with pytest.raises(vi.SettingsError, match=r"two sources are called 'a\.MP4'"):
        find_sources([*given, SourceRow(tmp_path / "c.mp4", "a.MP4")])


def test_derived_names_are_fit_for_the_output_folder(tmp_path):
    make(tmp_path, "a.mp4", "a.mp4.jsonl/b.mp4", "summary.json/c.mp4", "d\\\n.mp4", ".e.mp4")
    names = names_of(tmp_path, tmp_path / ".e.mp4")
    assert names == ["a.mp4", "d__.mp4", "a.mp4.jsonl~/b.mp4", "summary.json~/c.mp4", "_e.mp4"]
    assert list(map(check_name, names)) == names


@pytest.mark.parametrize(
    "name",
    [
        *["", " ", "/a", "a/", "a//b", "..", "a/../b", ".a", "a/.videoinfer", "a\\b", "a\nb"],
        *["a\0", "\udcff", "é" * 101, "a/" * 600 + "a", "a.jsonl/b", "Summary.json/b", 7, None],
        "rtsp://admin:secret@127.0.0.1/1",
    ],
    ids=lambda name: ascii(name)[:20],
)
def test_names_that_are_refused(name):
    with pytest.raises(vi.SettingsError, match="name") as caught:
        check_name(name)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("name", ["gate", "Süd/门 1.mp4", "a..b", "summary.json", "10:30 @ door"])
def test_names_that_are_kept(tmp_path, name):
    make(tmp_path, "a.mp4")
    assert names_of(SourceRow(tmp_path / "a.mp4", name)) == [name]
