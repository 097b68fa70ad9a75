"""The page, in Chromium."""

import dataclasses
import json
import shutil
from importlib.util import find_spec

import pytest

from tests.conftest import need
from tests.support.cameras import LOOP
from tests.support.networks import save, shapes_detector
from tests.support.serving import TOKEN, Server, make_site
from tests.support.waiting import free_port, wait_for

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


@pytest.fixture
def page(browser):
    """It fails on a script's error, an alert, a breach of the policy, or a request elsewhere."""
    page, faults = browser.new_page(viewport={"width": 1280, "height": 720}), []
    page.sent = []
    page.on("request", lambda request: page.sent.append(request))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog.message))
    page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
    yield page
    page.close()
    assert not faults
    assert all(request.url.startswith("http://127.0.0.1:") for request in page.sent)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return tmp_path_factory.mktemp("site")


@pytest.fixture(scope="module")
def running(browser, site):
    network = shapes_detector()
    [names] = [entry for entry in network.metadata_props if entry.key == "names"]
    names.value = json.dumps([HOSTILE, "patch"])
    with Server(site, *make_site(site, save(network, site / "shapes.onnx"))) as server:
        yield server


@pytest.fixture
def server(running):
    yield running
    running.clear()


def until(page, condition):
    """Playwright hears of requests only while it is being called."""
    return wait_for(lambda: page.wait_for_timeout(30) or condition())


def test_a_camera_by_keyboard_with_hostile_text(server, page, expect):
    page.goto(server.url)
    expect(page.get_by_text("No cameras yet.")).to_be_visible()
    page.keyboard.press("Tab"), page.keyboard.press("Tab"), page.keyboard.press("Enter")
    page.keyboard.type("absent.mp4\n")
    expect(page.locator("#adding .error")).to_contain_text("--files")
    page.get_by_label("URL").fill("clip.mp4")
    page.get_by_label("Params").fill(f"note = {HOSTILE}\n\nevery=5")
    page.get_by_label("Name (optional)").fill(f"a/{HOSTILE}")
    page.keyboard.press("Enter")

    expect(page.locator(".tile .name")).to_have_text(f"a/{HOSTILE}")
    expect(page.locator(".tile .figures")).to_contain_text(" ms")
    expect(page.locator("#events li").first).to_contain_text(f"tick note={HOSTILE}")
    expect(page.locator("#steps")).to_contain_text("infer shapes every=5")
    expect(page.locator(".tile canvas")).to_have_attribute("aria-label", f"{HOSTILE}, patch")

    page.keyboard.press("Tab"), page.keyboard.press("Enter")
    expect(page.locator("#detail-name")).to_have_text(f"a/{HOSTILE}")
    expect(page.locator("#facts")).to_contain_text("{}\u00d7{}".format(*LOOP.size))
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


def test_a_bad_script_is_shown(server, site, page, expect):
    script = site / "graph.lua"
    text = script.read_text()
    page.goto(server.url)
    script.write_text(f"error([[{HOSTILE}]])")
    expect(page.locator("#graph-error")).to_contain_text(f"graph.lua:1: {HOSTILE}")
    script.write_text(text)
    expect(page.locator("#graph-error")).to_be_hidden()
    revision = int(server.metrics()["graph_revision",])
    page.get_by_role("button", name="Reload").click()
    expect(page.locator("#graph-name")).to_have_text(f"graph.lua · revision {revision + 1}")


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
    assert not [request for request in page.sent if TOKEN in request.url]


def test_the_api_page(server, page, expect):
    page.goto(f"{server.url}/docs")
    expect(page.get_by_role("heading", level=2)).to_have_count(9)
    expect(page.locator("section", has_text="POST /sources")).to_contain_text("url, name, params")
