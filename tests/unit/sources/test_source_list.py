"""Lists of sources, as spreadsheets save them and people type them."""

import zipfile
from pathlib import Path

import pytest

import videoinfer as vi
from videoinfer.sources import source_list
from videoinfer.sources.source_list import SourceRow, read_source_list

CLEAN = "url,name,zone\na.mp4,Süd,007\nin/b.mp4,,\n"
SAVED = {
    "clean": CLEAN,
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "sep line": "\ufeffsep=|\r\n" + CLEAN.replace(",", "|"),
    "case and spaces": ' URL , Name,ZONE\xa0\n a.mp4 , "Süd", 007\nin/b.mp4',
    "empty rows and columns": "\n,,,,\nurl,name,zone,,\n\na.mp4,Süd,007,,\n,,,,\nin/b.mp4,,,,\n",
    "quoted": '"url";"name";"zone"\n"a.mp4";"Süd";"007"\n"in/b.mp4";"";""\n',
    "other order": "zone,name,url\n007,Süd,a.mp4\n,,in/b.mp4\n",
    "title": "Cameras; May,,\n\n" + CLEAN,
    "row numbers": ",url,name,zone\n0,a.mp4,Süd,007\n1,in/b.mp4,,\n",
}


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "list.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_source_list(path)

    return read


@pytest.mark.parametrize("form", SAVED)
def test_every_way_of_saving_gives_the_same(read, tmp_path, form):
    assert read(SAVED[form]) == [
        SourceRow(tmp_path / "a.mp4", "Süd", {"zone": "007"}),
        SourceRow(tmp_path / "in/b.mp4", None, {}),
    ]


def test_separators_inside_cells(read, tmp_path):
    assert read('url\na,b;c.mp4\n"d,e.mp4"\n') == [
        SourceRow(tmp_path / "a,b;c.mp4"),
        SourceRow(tmp_path / "d,e.mp4"),
    ]
    (entry,) = read('url;x, y, z;note\r\na.mp4;0,5;"one;\r\n""two"""\r\n')
    assert entry.params == {"x, y, z": "0,5", "note": 'one;\n"two"'}


def test_absolute_paths_and_file_urls(read):
    entries = read("url\n/v/a%20.mp4\nfile:///v/a%20b#1.mp4\nFILE://localhost/v/c.mp4\n~/d.mp4")
    paths = [Path("/v/a%20.mp4"), Path("/v/a b#1.mp4"), Path("/v/c.mp4"), Path.home() / "d.mp4"]
    assert [entry.location for entry in entries] == paths


CAMERA = "rtsp://admin:secret@127.0.0.1/1"
FAULTS = [
    ("", " lists no source"),
    ("url,name\n,\n", " lists no source"),
    ("path,name\na.mp4,a\n", ":1: there is no url column"),
    (f"{CAMERA}\n", ":1: there is no url column"),
    ("a.mp4\nurl\nz.mp4\n", ":1: this row is above the headers, on line 2"),
    ("url,Zone,zone \n", ":1: two columns are called 'zone'"),
    ('url,note\na.mp4,"two\nlines"\n\n,x\n', ":5: the url cell is empty"),
    ("url,name\na.mp4,gate\nb.mp4,GATE\n", ":3: the name 'GATE' is also on line 2"),
    (f"url,name\n{CAMERA},a,b\n", ":2: cell 3 has no header"),
    ("url,,name\na.mp4,x,a\n", ":2: cell 2 has no header"),
    ('url,note\na.mp4,"open\nb.mp4,x\n', ':2: a cell that starts with " must end'),
    ('url\n"a.mp4\nb.mp4"\n', ":2: the url cell has several lines"),
    ("url,name\na.mp4,../a\n", ":2: the name '../a' has a part that starts with a dot"),
    (f"url,name\ngate,{CAMERA}\n", ":2: the name (not shown"),
    (f"url\n{CAMERA.replace('rtsp', 'rstp')}\n", ":2: a URL must start with"),
    ("url,name\nrtsp://admin:secret,x@127.0.0.1/1\n", ":2: the URL needs a host"),
    ("url\nfile://a.mp4\n", ":2: a file URL has three slashes"),
    (CLEAN.encode("cp1252"), ':2: the text is not UTF-8: save it as "CSV UTF-8"'),
    (b"\xef\xbb\xbfurl\n\xfc", ":2: the text is not UTF-8"),
    (CLEAN.encode("utf-16"), ":1: the text is not UTF-8"),
    ("url\n".encode("utf-16-le"), ":1: there is no url column"),
]


@pytest.mark.parametrize(("content", "message"), FAULTS)
def test_faults_are_named_with_their_line(read, content, message):
    with pytest.raises(vi.SettingsError) as caught:
        read(content)
    assert f"list.csv{message}" in str(caught.value)
    assert "secret" not in str(caught.value)


def test_a_camera(read):
    entries = read(f"url,name\n{CAMERA}?a=1;b=2,gate\n")
    assert entries == [SourceRow(f"{CAMERA}?a=1;b=2", "gate")]
    assert "secret" not in repr(entries)


def test_files_that_are_no_list(tmp_path):
    with zipfile.ZipFile(tmp_path / "list.xlsx", "w") as workbook:
        workbook.writestr("xl/workbook.xml", "<workbook/>")
    with pytest.raises(vi.SettingsError, match=r"is a workbook.*CSV UTF-8"):
        read_source_list(tmp_path / "list.xlsx")
    with pytest.raises(vi.SettingsError, match=r"cannot read the list .*absent\.csv: No such"):
        read_source_list(tmp_path / "absent.csv")


def test_a_long_list_and_the_limits(read, monkeypatch):
    content = "url,name\n" + "".join(f"{n}.mp4,camera {n}\n" for n in range(100_000))
    entries = read(content)
    assert len(entries) == 100_000 and entries[-1].name == "camera 99999"
    monkeypatch.setattr(source_list, "MAX_ROWS", 10)
    assert len(read("url\r\n" + "a.mp4\r\n\r\n" * 10)) == 10
    # Before any row is looked at.
    monkeypatch.setattr(source_list, "locate_source", None)
    for ending in ("\n", "\r\n", "\r"):
        with pytest.raises(vi.SettingsError, match=":12: a list may have at most 10 rows"):
            read(ending.join(content.split("\n")[:12]))
    monkeypatch.setattr(source_list, "MAX_LIST_BYTES", 1 << 20)
    with pytest.raises(vi.SettingsError, match="is over 1 MiB"):
        read(content)
