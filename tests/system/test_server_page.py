"""The page, in Chromium."""

import contextlib
import dataclasses
import json
import re
import shutil
from importlib.util import find_spec
from urllib.parse import quote

import pytest

from tests.conftest import need
from tests.support import networks
from tests.support.cameras import LOOP, PASSWORD, Camera, MediaMtx
from tests.support.serving import TOKEN, Server, make_site
from tests.support.waiting import free_port, wait_for
from videoinfer.analytics.tracker import StreamTracker, TrackOptions
from videoinfer.analytics.visits import compiled_counter

QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
QUIET += ["--disable-background-networking", "--disable-component-update"]
HOSTILE = "<img src=x onerror=alert(1)>\"'&amp; #?%41"
# The leftmost columns with the clip's red, and with the colour in which the first class is drawn.
EDGES = """canvas => {
  const { width, height } = canvas;
  if (!width) return null;
  const row = canvas.getContext("2d").getImageData(0, Math.round(height * 0.3), width, 1).data;
  const columns = (colour) => [...Array(width).keys()].filter(
    (x) => colour.every((level, c) => Math.abs(row[4 * x + c] - level) < 30));
  return [columns([220, 40, 40])[0], columns([95, 212, 160])[0]];
}"""
# Whether each point is painted when a record is shown over an empty picture.
PAINTED = """async ([record, points]) => {
  const { Screen } = await import("./static/screen.js");
  const frame = document.body.appendChild(document.createElement("div"));
  const canvas = frame.appendChild(document.createElement("canvas"));
  Object.assign(canvas.style, { width: "200px", height: "200px" });
  const bitmap = await createImageBitmap(new ImageData(1, 1));
  Object.assign(new Screen(frame), { record, bitmap }).draw();
  return points.map(([x, y]) => canvas.getContext("2d").getImageData(x, y, 1, 1).data[3] > 0);
}"""

COUNTING = """
local shapes = vi.model { file = %s, size = 320 }
function graph(stream)
  local objects = stream:infer(shapes, { every = 2 }):track()
  objects:line { name = "kerb", points = { { 0.1, 0.95 }, { 0.9, 0.95 } } }
  objects:drawn()
  stream:crops()
  stream:clips { before_seconds = 4, after_seconds = 0.5 }
end
"""
# The colour of lines, as [x, y] of each pixel that has it, in fractions of the canvas.
YELLOW = """canvas => {
  const { width, height } = canvas;
  if (!width) return [];
  const { data } = canvas.getContext("2d").getImageData(0, 0, width, height);
  return [...Array(width * height).keys()]
    .filter((at) => [255, 225, 77].every((level, c) => Math.abs(data[4 * at + c] - level) < 12))
    .map((at) => [(at % width) / width, Math.floor(at / width) / height]);
}"""
OPEN_EVENT = """async event =>
  (await import("./static/evidence.js")).openEvent(event, [], () => Infinity)"""


@pytest.fixture(scope="module")
def browser():
    need(find_spec("playwright") and shutil.which("chromium"), "needs Playwright and Chromium")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        yield browser
        browser.close()


@pytest.fixture
def expect(browser):
    from playwright.sync_api import expect

    return expect


@contextlib.contextmanager
def opened(browser, width=1280, height=720, **options):
    """It fails on a script's error, an alert, a breach of the policy, or a request elsewhere."""
    page, faults = browser.new_page(viewport={"width": width, "height": height}, **options), []
    page.sent = []
    page.on("request", lambda request: page.sent.append(request))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog.message))
    page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
    yield page
    page.close()
    assert not faults
    urls = [request.url.removeprefix("blob:") for request in page.sent]
    assert all(url.startswith(("http://127.0.0.1:", "data:")) and TOKEN not in url for url in urls)


@pytest.fixture
def page(browser):
    with opened(browser) as page:
        yield page


@pytest.fixture
def phone(browser):
    with opened(browser, 390, 760, has_touch=True, is_mobile=True) as page:
        yield page


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return tmp_path_factory.mktemp("site")


@pytest.fixture(scope="module")
def running(browser, site):
    network = networks.shapes_detector()
    [names] = [entry for entry in network.metadata_props if entry.key == "names"]
    names.value = json.dumps([HOSTILE, "patch"])
    with Server(site, *make_site(site, networks.save(network, site / "shapes.onnx"))) as server:
        yield server


@pytest.fixture
def compiled():
    """Fills Numba's cache, so that no wait on the page includes the server's compiling."""
    StreamTracker(TrackOptions())
    compiled_counter()


@pytest.fixture
def server(running):
    yield running
    running.clear()


def until(page, condition):
    """Playwright hears of requests only while it is being called."""
    return wait_for(lambda: page.wait_for_timeout(30) or condition())


def place(page, size, x, y):
    """Where a point of a frame of that size lies in the window, once the large view has it."""
    until(page, page.locator("#add-line").is_enabled)
    box = page.locator("#detail canvas").bounding_box()
    scale = min(box["width"] / size[0], box["height"] / size[1])
    return (
        box["x"] + box["width"] / 2 + (x - 0.5) * size[0] * scale,
        box["y"] + box["height"] / 2 + (y - 0.5) * size[1] * scale,
    )


def drag(page, start, end):
    page.mouse.move(*place(page, LOOP.size, *start))
    page.mouse.down()
    page.mouse.move(*place(page, LOOP.size, *end), steps=3)
    page.mouse.up()


def press(page, name):
    page.locator("dialog[open]").last.get_by_role("button", name=name, exact=True).first.click()


def save(page, expect, server, name):
    """Gives the source's drawings, with their points to two places."""
    press(page, "Save")
    expect(page.locator("#saving")).to_be_hidden()
    return [
        own | {"points": [[round(value, 2) for value in point] for point in own["points"]]}
        for own in server.sources()[name]["drawings"]
    ]


def test_a_camera_by_keyboard_with_hostile_text(server, page, expect):
    page.goto(server.url)
    expect(page.get_by_text("No cameras yet.")).to_be_visible()
    expect(page.locator("#search-off")).to_contain_text("--index and --out")
    page.keyboard.press("Tab"), page.keyboard.press("Tab"), page.keyboard.press("Enter")
    page.keyboard.type("absent.mp4\n")
    expect(page.locator("#adding .error")).to_contain_text("--files")
    page.get_by_label("a file on the server").select_option("clip.mp4")
    page.get_by_label("Params").fill(f"note = {HOSTILE}\n\nevery=5")
    page.get_by_label("Name (optional)").fill(f"a/{HOSTILE}")
    page.keyboard.press("Enter")

    expect(page.locator(".tile .name")).to_have_text(f"a/{HOSTILE}")
    expect(page.locator(".tile .figures")).to_contain_text(" ms")
    expect(page.locator("#events li").first).to_contain_text(f"tick note={HOSTILE}")
    expect(page.locator("#steps")).to_contain_text("infer shapes every=5")
    expect(page.locator(".tile canvas")).to_have_attribute("aria-label", f"{HOSTILE}, patch")

    page.keyboard.press("Tab"), page.keyboard.press("Tab"), page.keyboard.press("Enter")
    expect(page.locator("#detail-name")).to_have_text(f"a/{HOSTILE}")
    expect(page.locator("#facts")).to_contain_text("{}\u00d7{}".format(*LOOP.size))
    expect(page.locator("#caveats")).to_contain_text(
        re.compile(r"no objects:drawn.*no --out", re.S)
    )
    assert page.locator("img").count() == 0
    page.locator("#remove").press("Enter")
    page.keyboard.press("Tab"), page.keyboard.press("Enter")
    expect(page.locator(".tile")).to_have_count(0)
    assert server.sources() == {} and page.locator("dialog[open]").count() == 0


def test_boxes_move_with_the_picture(server, page):
    server.add("a")
    page.goto(server.url)
    canvas, seen = page.locator(".tile canvas"), set()

    def look():
        if edges := canvas.evaluate(EDGES):
            # One frame moves the rectangle by 4.4 pixels of the canvas.
            assert -1 <= edges[0] - edges[1] <= 5
            seen.add(edges[0])
        return len(seen) > 5

    until(page, look)


def test_an_oriented_box_is_drawn_in_place_of_the_one_around_it(server, page):
    page.goto(server.url)
    ship = {"box": [50, 50, 150, 150], "obb": [100, 100, 120, 20, 0.7854], "class_id": 0}
    record = {"source": "a", "width": 200, "height": 200, "objects": [ship | {"label": "ship"}]}
    # The middle of its lower end, that place mirrored, and an edge of the plain box.
    points = [[142, 142], [57, 142], [100, 150]]
    assert page.evaluate(PAINTED, [record, points]) == [True, False, False]


def test_a_bad_script_shows_in_every_view_of_a_phone(server, site, phone, expect):
    page, script = phone, site / "graph.lua"
    text = script.read_text()
    server.add("a", every=5)
    page.goto(server.url)
    script.write_text(f"error([[{HOSTILE}]])")
    expect(page.locator("#graph-error")).to_contain_text(f"graph.lua:1: {HOSTILE}")
    expect(page.locator("#graph-error")).to_be_in_viewport()
    for view, opener in [("detail", ".tile"), ("adding", "#edit")]:
        page.locator(opener).tap()
        expect(page.locator(f"#{view} .notices").get_by_text(HOSTILE)).to_be_in_viewport()
    press(page, "Cancel"), press(page, "Events")
    expect(page.locator("#history .notices").get_by_text(HOSTILE)).to_be_in_viewport()
    expect(page.locator("#history").get_by_text("no --out")).to_be_visible()
    page.locator("#history select[name=source]").select_option(label="Other…")
    page.get_by_label("Another camera").fill("gone")
    page.keyboard.press("Enter")
    expect(page.locator("#history-note")).to_have_text("No event matches.")
    page.locator("#history select[name=source]").select_option("a")
    page.locator("#found li").first.tap()
    expect(page.locator("#unsaved-note")).to_contain_text("--clips")
    press(page, "Close"), press(page, "Close"), press(page, "Close")
    script.write_text(text)
    expect(page.locator("#graph-error")).to_be_hidden()
    revision = int(server.metrics()["graph_revision",])
    page.get_by_role("button", name="Reload").click()
    expect(page.locator("#graph-name")).to_have_text(f"graph.lua · revision {revision + 1}")


def test_a_faulty_list_a_failing_rule_and_a_full_disk_show(tmp_path, shapes_model, phone, expect):
    listed, script = tmp_path / "list.csv", tmp_path / "graph.lua"
    flags = *make_site(tmp_path, shapes_model), "--out", tmp_path / "out", "--sources", listed
    listed.write_text("url,name,every\nfiles/clip.mp4,a,5\n")
    script.write_text(script.read_text().replace("if frame.", 'error("broken rule") if frame.'))
    full = {"videoinfer.sinks.disk_space._WARNING_SHARE": 2}
    with Server(tmp_path, *flags, constants=full) as server:
        phone.goto(server.url)
        listed.write_text("url,name\nfiles/clip.mp4,a\nnonsense://b,b\n")
        texts = re.compile("Frames fail on a: .*broken rule"), "list.csv:3", "disk"
        for text in texts:
            expect(phone.locator("#notices").get_by_text(text)).to_be_in_viewport()
        phone.locator("#add").tap()
        for text in texts:
            expect(phone.locator("#adding .notices").get_by_text(text)).to_be_in_viewport()


def test_96_cameras(server, site, page, expect):
    dataclasses.replace(LOOP, size=(80, 80)).write(site / "files" / "tiny.mp4")
    names = [*(f"gate/{number}" for number in range(94)), "__proto__", "7"]
    for name in names:
        server.add(name, "tiny.mp4", every=100)
    page.goto(server.url)
    tiles = page.locator(".tile:visible")
    expect(tiles).to_have_count(96)
    assert page.locator(".name").all_inner_texts()[2:] == names[:94]

    def places():
        return tiles.evaluate_all("all => all.map(tile => [tile.offsetLeft, tile.offsetTop])")

    def asked(path="/wall/pictures"):
        return [request for request in page.sent if path in request.url]

    def wanted():
        return asked()[-1].post_data_json["shown"].keys() if asked() else ()

    before = places()
    expect(page.locator(".tile canvas[aria-label]").nth(5)).to_be_visible()
    assert places() == before
    assert {"__proto__", "gate/0"} < wanted() and len(wanted()) < 48
    tiles.last.scroll_into_view_if_needed()
    until(page, lambda: "gate/93" in wanted() and "gate/0" not in wanted())
    page.get_by_label("Filter by name").fill("GATE/9")
    expect(tiles).to_have_count(5)

    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360

    page.evaluate("Object.defineProperty(document, 'hidden', { value: true })")
    page.sent.clear()
    page.wait_for_timeout(1300)
    assert not asked("/wall/")


def test_the_token_and_a_restart(tmp_path, shapes_model, page, expect):
    flags = *make_site(tmp_path, shapes_model), "--out", tmp_path / "out"
    options = {"port": free_port(), "token": TOKEN}
    canvas = page.locator(".tile canvas")

    def wait_for_motion():
        first = until(page, lambda: canvas.evaluate(EDGES))
        until(page, lambda: canvas.evaluate(EDGES) != first)

    with Server(tmp_path, *flags, **options) as server:
        server.add("a", every=5)
        page.goto(server.url)
        page.get_by_label("Token", exact=True).fill("wrong")
        page.keyboard.press("Enter")
        expect(page.locator("#signing-in .error")).to_contain_text("not the server's token")
        page.get_by_label("Token", exact=True).fill(TOKEN)
        page.keyboard.press("Enter")
        wait_for_motion()
    expect(page.locator("#notice")).to_contain_text("No connection")
    last_event = page.locator("#events li").first.text_content()
    with Server(tmp_path, *flags, **options):
        expect(page.locator("#notice")).to_be_empty()
        wait_for_motion()
        expect(page.locator("#events li").first).not_to_have_text(last_event)


def test_a_camera_that_is_down_says_why_and_is_edited(server, page, expect):
    url, password = page.get_by_label("URL"), page.get_by_label("New password")
    elsewhere, cause = f"127.0.0.1:{free_port()}/a", page.locator("#detail .picture small")
    page.goto(server.url)
    for leave in (lambda: press(page, "Cancel"), lambda: page.keyboard.press("Escape")):
        page.locator("#add").click()
        url.fill(f"rtsp://bob:hunter2@{elsewhere}")
        leave()
        expect(url).to_have_value("")

    with MediaMtx() as cameras, Camera(cameras.url("locked")):
        page.locator("#add").click()
        page.get_by_label("Name (optional)").fill("door")
        url.fill(cameras.url("locked", password="wrong"))
        press(page, "Add")
        expect(page.locator(".tile .picture")).to_contain_text("password is refused")
        expect(url).to_have_value("")
        params = {"every": 5, "quiet": False, "token": "t"}
        server.http.patch("/sources/door", json={"params": params}).raise_for_status()

        page.locator(".tile").click()
        expect(page.locator("#detail-steps")).to_contain_text("every=5")
        press(page, "Edit")
        expect(url).to_have_value(cameras.url("locked").replace("://", "://***@"))
        password.fill(PASSWORD)
        page.get_by_label("Params").fill("every=5\nquiet=false\ntoken=***\nnote=hello")
        with page.expect_request(lambda request: request.method == "PATCH") as patch:
            press(page, "Save")
        assert patch.value.post_data_json["params"] == params | {"token": "***", "note": "hello"}
        expect(password).to_have_value("")
        expect(page.locator("#events li").first).to_contain_text("note=hello")
        expect(cause).to_have_count(0)

    press(page, "Edit")
    url.fill(f"rtsp://***@{elsewhere}")
    press(page, "Save")
    expect(page.locator("#adding .error")).to_contain_text("stored password")
    url.fill(f"rtsp://bob@{elsewhere}")
    password.fill("new*p@ss")
    with page.expect_request(lambda request: request.method == "PATCH") as patch:
        press(page, "Save")
    assert patch.value.post_data_json == {"url": f"rtsp://bob:new%2Ap%40ss@{elsewhere}"}
    expect(cause).to_have_text(re.compile(r"^the connection is refused: [^()]*$"))
    expect(page.locator("#detail-error")).to_be_hidden()

    press(page, "Edit")
    page.get_by_label("a file on the server").select_option("clip.mp4")
    press(page, "Save")
    expect(cause).to_have_count(0)
    expect(page.locator("#facts")).to_contain_text("clip.mp4")


def test_a_line_is_drawn_counts_and_its_event_opens_after_a_restart(
    tmp_path, shapes_model, compiled, page, expect
):
    flags = *make_site(tmp_path, shapes_model), "--out", tmp_path / "out"
    (tmp_path / "graph.lua").write_text(COUNTING % json.dumps(str(shapes_model)))
    options = {"port": free_port(), "token": TOKEN}
    name, rows = "gate/#1 50%", page.locator("#found li")

    with Server(tmp_path, *flags, **options) as server:
        server.add(name)
        page.goto(server.url)
        page.get_by_label("Token", exact=True).fill(TOKEN)
        page.keyboard.press("Enter")
        page.locator(".tile").click()
        expect(page.locator("#scripted")).to_contain_text("0 in, 0 out")
        drag(page, (0.5, 0.95), (0.5, 0.8))
        expect(page.locator("#saving")).to_be_hidden()

        # A rectangle that loses a corner, and is then deleted by key.
        press(page, "Draw a zone")
        drag(page, (0.6, 0.7), (0.9, 0.9))
        drag(page, (0.6, 0.7), (0.9, 0.7))
        assert save(page, expect, server, name)[0]["points"] == [[0.9, 0.7], [0.9, 0.9], [0.6, 0.9]]
        press(page, "Delete")
        expect(page.locator("#drawings li")).to_have_count(0)
        # Someone else saves meanwhile.
        theirs = server.sources()[name]["drawings"][0] | {"name": "theirs"}
        server.http.patch(f"/sources/{quote(name)}", json={"drawings": [theirs]}).raise_for_status()
        expect(page.locator("#conflict")).to_be_visible()
        press(page, "Discard")
        expect(page.get_by_label("Name of the zone")).to_have_value("theirs")
        page.mouse.click(*place(page, LOOP.size, 0.85, 0.85))
        page.keyboard.press("Delete")

        press(page, "Draw a line")
        for end in [(0.3, 0.1), (0.4, 0.6)]:
            page.mouse.click(*place(page, LOOP.size, *end))
        drag(page, (0.4, 0.6), (0.3, 0.6))
        drag(page, (0.3, 0.2), (0.5, 0.2))
        press(page, "Reverse")
        page.get_by_label("Name of the line").fill("kerb")
        press(page, "Save")
        expect(page.locator("#editor-error")).to_contain_text("rename either")
        page.keyboard.press("Escape")
        expect(page.locator("#editor-error")).to_contain_text("Save or discard")
        page.get_by_label("Name of the line").fill(HOSTILE)
        # So that its clip has some seconds before the event, which the page is to skip.
        wait_for(lambda: server.sources()[name]["processed"] > 40, pause=0.1)
        line = {"kind": "line", "name": HOSTILE, "points": [[0.5, 0.6], [0.5, 0.1]]}
        assert save(page, expect, server, name) == [line]
        expect(page.locator("#drawings .counts")).to_have_text(re.compile(r"^[1-9]\d* in"))
        expect(page.locator("#caveats")).to_be_hidden()

        # The tile has it too. Its arrow points to the right.
        press(page, "Close")
        yellow = until(page, lambda: page.locator(".tile canvas").evaluate(YELLOW))
        assert {round(x, 1) for x, y in yellow if 0.45 < y < 0.6} == {0.5}
        assert any(x > 0.53 and abs(y - 0.35) < 0.01 for x, y in yellow)

    with Server(tmp_path, *flags, **options) as server:
        expect(page.locator("#notice")).to_be_empty()
        assert len(server.sources()[name]["drawings"]) == 1
        stamp = "new Date(Date.now() + %d * 864e5).toISOString().slice(0, 16)"
        page.locator("#search").click()
        page.get_by_label("Camera").first.select_option(name)
        page.locator("#history").get_by_label("From").fill(page.evaluate(stamp % 2))
        expect(page.locator("#history-note")).to_have_text("No event matches.")
        page.locator("#history").get_by_label("From").fill(page.evaluate(stamp % -2))
        page.locator("#history select[name=type]").select_option("linger")
        expect(page.locator("#history-note")).to_have_text("No event matches.")
        page.locator("#history select[name=type]").select_option("cross")
        expect(rows.last).to_contain_text(f"crossed {HOSTILE}, going in")

        # The oldest, which is of the first run.
        oldest = server.http.get("/events?type=cross").json()["events"][-1]
        rows.last.click()
        video = page.locator("#evidence video")
        expect(page.locator("#evidence canvas")).to_be_visible()
        until(page, lambda: video.evaluate("video => video.played.length"))
        assert video.evaluate("video => video.videoWidth") == LOOP.size[0]
        assert (start := oldest["clip_seconds"] - 2) > 0.5
        assert video.evaluate("video => video.played.start(0)") == pytest.approx(start, abs=0.1)
        clip, duration = tmp_path / "out" / oldest["clip"], video.evaluate("own => own.duration")
        with page.expect_download() as download:
            page.get_by_text("Download the clip").click()
        assert download.value.path().read_bytes() == clip.read_bytes()

        # Without a crop, its picture is the clip's frame, where the rectangle has just crossed.
        press(page, "Close")
        page.evaluate(OPEN_EVENT, oldest | {"crop": None})
        expect(page.locator("#evidence canvas")).to_be_visible()
        left = page.locator("#evidence canvas").evaluate(EDGES)[0]
        assert left in {LOOP.boxes(frame)["rectangle"][0] for frame in range(25, 34)}

        # As if it were still being written when it is opened.
        press(page, "Close")
        half = clip.read_bytes()[: clip.stat().st_size // 2]
        page.route("**/*.mp4", lambda route: route.fulfill(body=half), times=1)
        rows.last.click()
        until(page, lambda: video.evaluate("video => video.duration") == duration)

        press(page, "Close")
        dataclasses.replace(LOOP, codec="mpeg4", frames=3).write(clip)
        (tmp_path / "out" / oldest["crop"]).unlink()
        rows.last.click()
        expect(page.locator("#clip-note")).to_contain_text("cannot play")
        expect(page.get_by_text("Download the clip")).to_be_visible()
        expect(page.locator("#crop-note")).to_contain_text("no longer on the disk")
    expect(page.locator("#evidence .notices")).to_contain_text("No connection")


def test_drawing_by_touch_on_rotated_video(tmp_path, shapes_model, compiled, phone, expect):
    page, size = phone, (240, 400)
    dataclasses.replace(LOOP, size=size, frames=36, rotation=90).write(tmp_path / "tall.mp4")
    devtools = page.context.new_cdp_session(page)

    def swipe(*points):
        page.locator("#detail canvas").scroll_into_view_if_needed()
        for kind, point in zip(["Start", "Move", "Move"], points, strict=False):
            x, y = place(page, size, *point)
            touch = {"type": f"touch{kind}", "touchPoints": [{"x": x, "y": y}]}
            devtools.send("Input.dispatchTouchEvent", touch)
        devtools.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

    flags = "--model", shapes_model, "--files", tmp_path, "--device", "cpu", "--fps", 10
    with Server(tmp_path, *flags) as server:
        server.add("a", "tall.mp4")
        page.goto(server.url)
        page.locator(".tile").tap()
        page.locator("#add-line").tap()
        swipe((0.5, 0.6), (0.5, 0.3), (0.5, 0.1))
        page.locator("#add-zone").tap()
        for corner in [(0.5, 0.7), (0.9, 0.7), (0.9, 0.9), (0.5, 0.7)]:
            swipe(corner)
        # A new corner from the middle of an edge, and then the whole, as far as the picture's edge.
        swipe((0.7, 0.8), (0.6, 0.85), (0.5, 0.9))
        swipe((0.7, 0.8), (0.8, 0.8), (0.95, 0.8))
        page.get_by_label("Linger event after").fill("0.5")
        corners = [[0.6, 0.7], [1, 0.7], [1, 0.9], [0.6, 0.9]]
        line = {"kind": "line", "name": "line 1", "points": [[0.5, 0.6], [0.5, 0.1]]}
        zone = {"kind": "zone", "name": "zone 1", "points": corners, "linger_seconds": 0.5}
        assert save(page, expect, server, "a") == [line, zone]
        expect(page.locator("#drawings .line")).to_contain_text(re.compile(r"[1-9] in"))
        expect(page.locator("#drawings .zone")).to_contain_text("1 inside")
        expect(page.locator("#events")).to_contain_text("has stayed in zone 1 for")
        assert page.locator("#detail").evaluate("own => own.scrollWidth <= own.clientWidth")

        press(page, "Delete"), press(page, "Discard")
        expect(page.locator("#drawings li")).to_have_count(2)
        press(page, "Delete")
        assert save(page, expect, server, "a") == [line]
        expect(page.locator("#scripted li")).to_have_count(0)

        # While its camera is down, no frame tells what is counted.
        [line] = server.sources()["a"]["drawings"]
        change = {"url": f"rtsp://127.0.0.1:{free_port()}/a", "drawings": [line, zone]}
        server.http.patch("/sources/a", json=change).raise_for_status()
        expect(page.locator("#drawings .zone")).to_contain_text("entered")
        expect(page.locator("#drawings .line")).to_contain_text(re.compile(r"[1-9]\d* in"))
        press(page, "Delete")
        assert len(save(page, expect, server, "a")) == 1
        assert server.sources()["a"]["geometry"] == [line]


def test_events_in_words(server, page):
    page.goto(server.url)
    car = {"name": "gate", "label": "car", "track_id": 0}
    cases = {
        "car #0 crossed gate, going out, at 43 km/h": car
        | {"type": "cross", "direction": "out", "speed_kmh": 42.6},
        "car #0 left gate after 2 min, at a mean of 4.5 km/h": car
        | {"type": "leave", "dwell_seconds": 119.7, "speed_kmh": 4.5},
        "car #0 left gate after a moment": car | {"type": "leave", "dwell_seconds": 0},
        "car #0 has stayed in gate for 1 h 1 min": car | {"type": "linger", "dwell_seconds": 3690},
        "leave car #0, name=gate, why=[1]": car | {"type": "leave", "why": [1], "crop": "a.jpg"},
    }
    words = "async all => all.map((await import('./static/words.js')).sentence)"
    assert [" ".join(parts) for parts in page.evaluate(words, [*cases.values()])] == [*cases]


def test_the_api_page(server, page, expect):
    page.goto(f"{server.url}/docs")
    paths = server.http.get("/openapi.json").json()["paths"]
    expect(page.get_by_role("heading", level=2)).to_have_count(sum(map(len, paths.values())))
    expect(page.locator("section", has_text="POST /sources")).to_contain_text("url, name, params")
    expect(page.locator("main")).not_to_contain_text(re.compile(r"undefined|Default: \."))
