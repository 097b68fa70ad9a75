"""Who may ask, from where, for which sources, and with how large a body."""

import os

import pytest

from tests.support.cameras import LOOP
from tests.support.serving import TOKEN, Server, make_site
from tests.support.waiting import wait_for

ROUTES = [
    "GET /sources",
    "POST /sources",
    "PATCH /sources/a",
    "DELETE /sources/a",
    "GET /models",
    "GET /sources/a/snapshot.jpg",
    "GET /results",
    "GET /events",
    "GET /files/a.crops/20260101T000000Z-0-0.jpg",
    "GET /search",
    "POST /search",
    "GET /search/appearances",
    "GET /search/entry",
    "GET /wall/index",
    "GET /metrics",
    "POST /graph/reload",
    "POST /models/shapes/infer",
    "GET /v2",
    "GET /v2/models/shapes/ready",
    "POST /v2/models/shapes/infer",
    "GET /wall/state",
    "POST /wall/pictures",
]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return tmp_path_factory.mktemp("site")


@pytest.fixture(scope="module")
def server(site, shapes_model):
    with Server(site, *make_site(site, shapes_model)) as server:
        yield server


@pytest.fixture(scope="module")
def locked(tmp_path_factory, shapes_model):
    """With a token, and without --files."""
    flags = "--model", shapes_model, "--device", "cpu"
    with Server(tmp_path_factory.mktemp("locked"), *flags, token=TOKEN) as server:
        yield server


def status(server, route, **headers):
    method, path = route.split()
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    with server.http.stream(method, path, headers=headers) as response:
        return response.status_code


@pytest.mark.parametrize("route", ROUTES)
def test_the_token(locked, route):
    for wrong in ["", "Bearer", f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}x", TOKEN, b"Bearer \xe9"]:
        assert status(locked, route, authorization=wrong) == 401
    assert status(locked, f"{route}?token={TOKEN}", authorization="") == 401
    assert status(locked, route, authorization=f"bearer {TOKEN}") not in (401, 403)
    assert TOKEN not in locked.log


def test_what_needs_no_token(locked):
    for path in ("/", "/docs", "/healthz", "/v2/health/ready", "/openapi.json", "/static/wall.js"):
        assert status(locked, f"GET {path}", authorization="") == 200
    for path in ("/static/..%2Fguard.py", "/static/%2E%2E", "/static/nothing.js"):
        assert status(locked, f"GET {path}") == 404


@pytest.mark.parametrize("route", ROUTES)
def test_another_sites_page(server, locked, route):
    for either in (server, locked):
        for origin in ("http://example.test", "null", "http://127.0.0.1", f"{either.url}.test"):
            assert status(either, route, origin=origin) == 403
        for site in ("cross-site", "same-site"):
            assert status(either, route, sec_fetch_site=site) == 403
            assert status(either, route, sec_fetch_site=site, sec_fetch_dest="document") == 403
    assert status(server, route, origin=server.url, sec_fetch_site="same-origin") != 403


def test_a_link_to_the_page_works_but_not_a_frame(server):
    assert status(server, "GET /", sec_fetch_site="cross-site", sec_fetch_dest="document") == 200
    assert status(server, "GET /", sec_fetch_site="cross-site", sec_fetch_dest="iframe") == 403
    policy = server.http.get("/").headers["content-security-policy"]
    assert "script-src 'self';" in policy and "frame-ancestors 'none'" in policy
    assert "unsafe" not in policy


def test_the_host_header(server, locked):
    for host in ("example.test", "localhost.example.test", "127.0.0.1.example.test:80", "a@[::1]"):
        assert status(server, "GET /sources", host=host, origin=f"http://{host}") == 403
    for host in ("localhost", "LOCALHOST:1", "[::1]:8000", "127.0.0.1"):
        assert status(server, "GET /sources", host=host) == 200
    assert status(locked, "GET /sources", host="cameras.example.test") == 200


@pytest.mark.parametrize(
    ("route", "most"),
    [
        ("POST /sources", 2**18),
        ("POST /wall/pictures", 2**18),
        ("PATCH /sources/a", 2**18),
        ("POST /models/shapes/infer", 20 * 2**20),
    ],
)
def test_the_size_of_a_body(server, route, most):
    with server.connect(route, f"Content-Length: {most + 1}") as connection:
        assert b" 413 " in connection.recv(100)
    # The answer comes though the body never ends.
    with server.connect(route, "Transfer-Encoding: chunked") as connection:
        connection.sendall(b"%x\r\n%b" % (most + 1, b" " * (most + 1)))
        assert b" 413 " in connection.recv(100)
    assert server.http.request(*route.split(), content=b" " * most).status_code in (415, 422)


@pytest.mark.parametrize("scheme", ["ftp", "udp", "tcp", "srt", "concat", "subfile", "file+http"])
def test_only_the_camera_protocols(server, scheme):
    response = server.http.post("/sources", json={"url": f"{scheme}://127.0.0.1:{server.port}/"})
    assert response.status_code == 422 and "rtsp://" in response.json()["detail"]


def test_only_regular_files_below_the_folder(server, site):
    files, outside = site / "files", LOOP.write(site / "files-2" / "outside.mp4")
    (files / "below").mkdir()
    (files / "out.mp4").symlink_to(outside)
    (files / "out").symlink_to(outside.parent)
    (files / "in.mp4").symlink_to("clip.mp4")
    (files / "loop.mp4").symlink_to("loop.mp4")
    (outside.parent / "back").symlink_to(files)
    os.mkfifo(files / "pipe.mp4")
    refused = [
        *(str(outside), outside.as_uri(), "../files-2/outside.mp4", "../files-2/absent.mp4"),
        *("out.mp4", "out/outside.mp4", "out/absent.mp4", "../files-2/back/clip.mp4"),
        *(f"{files.as_uri()}/%2E%2E/files-2/outside.mp4", "concat:clip.mp4|clip.mp4", "pipe:0"),
        *("absent.mp4", "pipe.mp4", "loop.mp4", "below", ".", "x" * 5000),
    ]
    answers = {url: server.http.post("/sources", json={"url": url}) for url in refused}
    assert {url: answer.status_code for url, answer in answers.items()} == dict.fromkeys(
        refused, 403
    )
    assert len({answer.text for answer in answers.values()}) == 1
    assert server.sources() == {}
    for url in ("in.mp4", "below/../clip.mp4", str(files / "clip.mp4"), f"{files.as_uri()}/in.mp4"):
        server.wait_for_frames(server.add(None, url), 1)
        server.clear()


def test_a_playlist_does_not_lead_out_of_the_folder(server, site):
    LOOP.write(site / "secret.mp4")
    (site / "files" / "list.mp4").write_text(f"ffconcat version 1.0\nfile '{site}/secret.mp4'\n")
    server.add("list", "list.mp4")
    report = wait_for(lambda: (own := server.sources()["list"])["state"] == "ended" and own)
    assert report["frames"] == 0 and "playlist" in report["message"]
    server.clear()


def test_no_files_without_the_flag(locked, tmp_path):
    response = locked.http.post("/sources", json={"url": str(LOOP.write(tmp_path / "a.mp4"))})
    assert response.status_code == 403 and "--files" in response.json()["detail"]
