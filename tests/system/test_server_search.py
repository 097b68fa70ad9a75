"""Searching over HTTP and on the page, while cameras write into a folder that a job has used."""

# ruff: noqa: F811

import io
import json
import re
import time
from contextlib import ExitStack
from operator import itemgetter
from select import select
from urllib.parse import quote

import psutil
import pytest
from PIL import Image

import videoinfer as vi
from tests.support import words
from tests.support.cameras import LOOP
from tests.support.clips import COLOURS
from tests.support.serving import TOKEN, Server, make_site
from tests.support.waiting import wait_for
from tests.system.test_server_page import (  # noqa: F401
    HOSTILE,
    OPEN_EVENT,
    browser,
    expect,
    page,
    phone,
    press,
    until,
)
from tests.system.test_workers import is_gone

SCRIPT = """
local shapes = vi.model { file = %s, size = 160 }
local words = vi.model { file = %s }
function graph(stream)
  local objects = stream:infer(shapes, { every = 2 }):track()
  objects:index(words)
  if stream.name == "gate" then
    objects:line { name = "kerb", points = { { 0.35, 1 }, { 0.35, 0 } } }
    stream:crops()
    stream:clips { before_seconds = 0.5, after_seconds = 0.2 }
  end
end
"""
FILE, YARD = "archive.mp4", f"yard/{HOSTILE}"
MIDDLE = """canvas => [
  ...canvas.getContext("2d").getImageData(canvas.width / 2, canvas.height / 2, 1, 1).data
].slice(0, 3)"""
DROP = """(target, bytes) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([new Uint8Array(bytes)], "dropped.png"));
  target.dispatchEvent(new DragEvent("drop", { dataTransfer }));
}"""


def picture(colour, format="PNG"):
    Image.new("RGB", (60, 60), colour).save(file := io.BytesIO(), format)
    return file.getvalue()


def hits(server, path="/search", **query):
    return server.http.get(path, params=query).raise_for_status().json()["hits"]


def too_large(server):
    """The start of the answer to a picture of which nothing is sent but its size."""
    headers = f"Authorization: Bearer {TOKEN}", f"Content-Length: {21 * 2**20}"
    with server.connect("POST /search", *headers) as connection:
        return connection.recv(99)


def found(server, **query):
    return {(hit["source"], hit["label"]) for hit in hits(server, top=99, **query)}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return tmp_path_factory.mktemp("site")


@pytest.fixture(scope="module")
def server(site, shapes_model):
    flags = *make_site(site, shapes_model), "--out", site / "out", "--workers", 1
    models = shapes_model, words.write_model(site)
    (site / "graph.lua").write_text(SCRIPT % tuple(json.dumps(str(path)) for path in models))
    # Unlike the command, it keeps no ledger of its files.
    with vi.Pipeline(
        vi.Graph.from_lua(site / "graph.lua"), out=site / "out", device="cpu"
    ) as pipeline:
        pipeline.add_source(LOOP.write(site / FILE))
        assert list(pipeline)
    with Server(site, *flags, token=TOKEN) as server:
        # Each loop of a clip has new tracks, so they are stopped once they have been found.
        server.add("gate")
        wait_for(lambda: server.http.get("/events").json()["events"], pause=0.1)
        server.clear()
        server.add(YARD)
        wait_for(lambda: len(found(server, q="green") | found(server, q="red")) == 6, pause=0.1)
        server.clear()
        yield server
        # A process that hangs does not outlive the server.
        wait_for(lambda: server.http.get("/search?q=red").is_success)
        (hung := search_process(server)).suspend()
    wait_for(lambda: is_gone(hung.pid))


def test_searching_over_http(server, site):
    everywhere = FILE, "gate", YARD
    assert found(server, q="a red thing") == {(name, "rectangle") for name in everywhere}
    assert server.http.get("/search?q=an+elephant").json() == {"hits": []}
    assert len(hits(server, q="red", top=2, source="", label="", start="", end="", like="")) == 2
    assert found(server, q="green", source=[FILE, YARD]) == {
        (FILE, "patch"),
        (YARD, "patch"),
    }
    assert not found(server, q="green", label="rectangle")
    assert "'gate'" in server.http.get("/search?q=red&source=gates").json()["notes"][0]

    # Only the cameras have a clock.
    patch = min(hits(server, q="green", source="gate", top=99), key=itemgetter("wall_start"))
    assert found(server, q="green", start="2020-01-01T00:00") == {
        ("gate", "patch"),
        (YARD, "patch"),
    }
    assert found(server, q="green", end=patch["wall_start"] + 0.002) == {("gate", "patch")}
    assert not found(server, q="green", start=time.time() + 3600)
    day = time.strftime("%Y-%m-%d", time.gmtime(patch["wall_start"]))
    assert ("gate", "patch") in found(server, q="green", start=day, end=day)
    assert server.http.get("/search?q=green&start=2020-01-01T00:00+02:00").json()["hits"]
    assert found(server, q="green", source=FILE, start=1)
    assert not found(server, q="green", source=FILE, start=3)

    [alike] = hits(server, like=patch["id"], top=1)
    assert alike["label"] == "patch" and alike["id"] != patch["id"]
    for format in ("PNG", "JPEG", "WEBP"):
        answer = server.http.post("/search?source=gate", content=picture(COLOURS["patch"], format))
        assert answer.json()["hits"][0]["label"] == "patch"
    seen = hits(server, "/search/appearances", id=patch["id"])
    assert seen[0]["id"] == patch["id"]
    assert [*dict.fromkeys(hit["source"] for hit in seen)] == ["gate", YARD, FILE]
    for hit in seen:
        answer = server.http.get(f"/files/{quote(hit['thumbnail'])}")
        with Image.open(io.BytesIO(answer.content)) as image:
            middle = image.getpixel((image.width // 2, image.height // 2))
        assert middle == pytest.approx(COLOURS["patch"], abs=20)

    event = server.http.get("/events").json()["events"][-1]
    where = {key: event[key] for key in ("source", "track_id", "wall_time")}
    entry = server.http.get("/search/entry", params=where).json()
    assert (entry["source"], entry["track_id"]) == ("gate", event["track_id"])
    assert entry["label"] == "rectangle"


def test_bad_searches_and_files_that_are_not_served(server, site):
    (mine := site / "out/mine.png").write_bytes(picture("red"))
    (site / "out/other.thumbnails").mkdir()
    (site / "out/other.thumbnails/0-0-01234567.jpg").write_bytes(picture("red", "JPEG"))
    refused = {
        404: [
            *(f"search?like={like}" for like in (mine, "mine.png", f"{server.url}/", "%00%ff")),
            *("search/appearances?id=0", f"search/entry?source=gate&track_id={10**30}"),
            "files/other.thumbnails/0-0-01234567.jpg",
        ],
        422: [
            *("search", "search?q=+", "search?q=%3F", "search?q=red&like=0", "search/entry"),
            *(f"search?q=red&{bad}" for bad in ("top=0", "top=501", "start=noon", "start=2&end=1")),
            *(f"search?q=red&model={site / 'words.onnx'}", f"search?q={'red+' * 300}"),
        ],
    }
    for status, paths in refused.items():
        assert {path: server.http.get(f"/{path}").status_code for path in paths} == dict.fromkeys(
            paths, status
        )
    assert hits(server, q="red", model="words")
    for status, content in [(415, b""), (415, picture("red", "GIF")), (422, picture("red")[:60])]:
        assert server.http.post("/search", content=content).status_code == status
    assert b" 413 " in too_large(server)


def sign_in(page, server):
    page.goto(server.url)
    page.get_by_label("Token", exact=True).fill(TOKEN)
    page.keyboard.press("Enter")


def shows(page, canvas, label):
    until(page, lambda: canvas.evaluate(MIDDLE) == pytest.approx(COLOURS[label], abs=20))


def test_the_page_by_keyboard(server, page, expect):
    cards, note = page.locator("#hits li"), page.locator("#finder-note")
    words, subject = page.get_by_label("What to find"), page.locator("#subject")
    sign_in(page, server)

    # The first answer is slow, and comes after the second.
    held = []
    page.route("**/search?*", lambda route: held.append(route), times=1)
    page.get_by_label("Search the footage").fill("red")
    page.keyboard.press("Enter")
    expect(note).to_contain_text("loads its model")
    expect(words).to_be_focused()
    expect(page.locator("#unindexed-note")).to_be_hidden()
    words.fill("green")
    page.keyboard.press("Enter")
    expect(note).to_contain_text(f"{len(hits(server, q='green', top=24))} hits")
    held[0].continue_()
    expect(cards.filter(has_text=YARD).first).to_contain_text(
        re.compile(r"patch #\d.*\d\d:\d\d:\d\d")
    )
    expect(cards.filter(has_text=FILE)).to_contain_text("at 0:00")
    for card in cards.all():
        shows(page, card.locator("canvas"), "patch")

    page.locator("#finder").get_by_label("Camera").select_option(YARD)
    expect(cards).to_have_count(len(hits(server, q="green", source=YARD, top=24)))
    page.get_by_label("Class").select_option("rectangle")
    expect(note).to_have_text("Nothing matches “green” with these filters.")
    page.get_by_label("Class").select_option("")
    since = page.locator("#finder").get_by_label("From")
    since.fill("1999-01-01T00:00")
    expect(cards.first).to_contain_text("patch")
    since.fill("2999-01-01T00:00")
    expect(note).to_have_text("Nothing matches “green” with these filters.")
    since.fill("")
    page.locator("#finder").get_by_label("Camera").select_option("")
    words.fill(HOSTILE)
    words.press("Enter")
    expect(note).to_have_text(f"Nothing matches “{HOSTILE}”.")
    assert page.locator("img").count() == 0

    press(page, "Back")
    cards.filter(has_text="gate").first.locator(".hit").focus()
    page.keyboard.press("Tab"), page.keyboard.press("Enter")
    expect(subject).to_contain_text(re.compile(r"Like patch #\d+gate"))
    expect(subject).to_be_focused()
    expect(cards.first).to_contain_text("patch")
    cards.first.locator(".hit").press("Enter")
    shows(page, page.locator("#evidence canvas"), "patch")
    page.locator("#appearances").press("Enter")
    expect(note).to_contain_text("the earliest first")
    sources = cards.locator(".words > :nth-child(2)").all_text_contents()
    assert [*dict.fromkeys(sources)] == ["gate", YARD, FILE]

    page.locator("#finder").evaluate(DROP, list(picture(COLOURS["rectangle"])))
    expect(subject).to_have_text("Like dropped.png")
    expect(cards.first).to_contain_text("rectangle")

    # A hit's event has a clip.
    words.fill("red")
    words.press("Enter")
    event = server.http.get("/events").json()["events"][-1]
    name = re.compile(rf"rectangle #{event['track_id']}gate")
    cards.filter(has_text=name).locator(".hit").press("Enter")
    until(page, lambda: page.locator("#evidence video").evaluate("video => video.played.length"))
    page.keyboard.press("Escape")
    expect(cards.filter(has_text=name).locator(".hit")).to_be_focused()


def test_pictures_and_events_on_a_phone(server, site, phone, expect):
    page, cards = phone, phone.locator("#hits li")
    sign_in(page, server)
    page.locator("#search-box button").tap()
    expect(page.locator("#finder-note")).to_contain_text("Describe what to find")

    def choose(content):
        with page.expect_file_chooser() as chooser:
            page.locator("#choose-picture").tap()
        chooser.value.set_files({"name": "it.png", "mimeType": "image/png", "buffer": content})

    choose(b"no picture")
    expect(page.locator("#finder-error")).to_have_text("Choose a JPEG, PNG or WebP picture.")
    [gone] = hits(server, q="green", source=FILE)
    (site / "out" / gone["thumbnail"]).unlink()
    choose(picture(COLOURS["patch"]))
    expect(cards.first).to_contain_text("patch")
    page.locator("#finder").get_by_label("Camera").select_option(FILE)
    expect(cards.first).to_contain_text("Picture deleted")
    assert page.locator("#finder").evaluate("own => own.scrollWidth <= own.clientWidth")
    cards.first.locator(".hit").tap()
    expect(page.locator("#crop-note")).to_contain_text("no longer on the disk")
    press(page, "Close"), press(page, "Close")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390

    page.get_by_role("button", name="Past events").tap()
    page.locator("#found li").last.tap()
    press(page, "Find similar")
    expect(page.locator("#subject")).to_contain_text(re.compile(r"Like rectangle #\d+gate"))
    expect(page.locator("#finder-title")).to_be_focused()
    expect(cards.first).to_contain_text("rectangle")

    # An event of no track is searched by its picture.
    event = server.http.get("/events").json()["events"][-1]
    page.evaluate(OPEN_EVENT, event | {"track_id": None})
    expect(page.locator("#appearances")).to_be_hidden()
    press(page, "Find similar")
    expect(page.locator("#subject")).to_have_text("Like the event's picture")
    expect(cards.first).to_contain_text("rectangle")


def search_process(server):
    children = psutil.Process(server.process.pid).children()
    [found] = [own for own in children if "videoinfer.server.search_process" in own.cmdline()]
    return found


def test_searches_that_wait_are_bounded_and_outlast_their_process(server):
    assert hits(server, q="red")
    searcher = search_process(server)
    assert searcher.nice() > psutil.Process(server.process.pid).nice()
    searcher.suspend()
    with ExitStack() as stack:
        stack.callback(searcher.kill)
        request = "GET /search?q=red", f"Authorization: Bearer {TOKEN}"
        waiting = [stack.enter_context(server.connect(*request)) for _ in range(17)]
        [refused] = select(waiting, [], [], 60)[0]
        assert b" 429 " in refused.recv(99)
        server.wait_for_frames(server.add("late"))
        server.clear()
        assert set(server.http.get("/wall/index").json()["labels"]) == {"patch", "rectangle"}
        # Those whose clients have gone give up their places.
        for connection in waiting:
            connection.close()
        wait_for(lambda: b" 413 " in too_large(server), pause=0.1)
    wait_for(lambda: server.http.get("/search?q=red").json().get("hits"), pause=0.1)
