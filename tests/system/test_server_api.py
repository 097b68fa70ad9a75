"""The routes, against one running server."""

import contextlib
import io
import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import cv2
import numpy as np
import pytest

from tests.support.cameras import LOOP, PASSWORD, Camera, HttpCamera, MediaMtx, frame_index
from tests.support.clips import COLOURS
from tests.support.serving import Server, make_site
from tests.support.waiting import free_port, wait_for

AWKWARD_NAME = 'gate/nörth "1" 50% #?/snapshot.jpg'


@pytest.fixture(scope="module")
def running(tmp_path_factory, shapes_model):
    folder = tmp_path_factory.mktemp("site")
    constants = {
        "videoinfer.server.sse.MAX_QUEUED_RECORDS": 100,
        "videoinfer.server.image_requests.MAX_WAITING_REQUESTS": 8,
    }
    flags = *make_site(folder, shapes_model), "--write-params", "--out", folder / "out"
    with Server(folder, *flags, constants=constants) as server:
        yield server


@pytest.fixture
def server(running):
    yield running
    running.clear()


def encoded(rgb, format="PNG", **options):
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(rgb).save(file, format, **options)
    return file.getvalue()


def check_boxes(record, index):
    found = {item["label"]: item["box"] for item in record["objects"]}
    assert found.keys() == COLOURS.keys()
    for label, box in LOOP.boxes(index).items():
        np.testing.assert_allclose(found[label], box, atol=5)


def test_adding_listing_and_removing(server):
    assert server.http.get("/healthz").json() == {"ok": True}
    assert server.add(AWKWARD_NAME) == AWKWARD_NAME
    assert [server.add(None, every=9), server.add(None, every=9)] == ["clip.mp4", "clip~2.mp4"]
    server.wait_for_frames(AWKWARD_NAME)
    report = server.sources()[AWKWARD_NAME]
    assert report["state"] == "running" and report["latency_seconds"]["p99"] > 0
    again = server.http.post("/sources", json={"url": "clip.mp4", "name": "CLIP.mp4"})
    assert again.status_code == 409

    path = f"/sources/{quote(AWKWARD_NAME)}"
    assert server.http.get(f"{path}/snapshot.jpg").headers["content-type"] == "image/jpeg"
    assert server.http.delete(path).status_code == 204
    assert list(server.sources()) == ["clip.mp4", "clip~2.mp4"]
    assert server.http.delete(path).status_code == 404
    assert server.http.get(f"{path}/snapshot.jpg").status_code == 404


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        (b"", "not valid"),
        (b"url=clip.mp4", "not valid"),
        ('{"url": "clip.mp4"}'.encode("utf-16"), "UTF-8"),
        (b'{"name": "a"}', "url"),
        (b'{"url": "clip.mp4", "nmae": "a"}', "nmae"),
        (b'{"url": "clip.mp4", "name": "../a"}', "dot"),
        (b'{"url": "clip.mp4", "name": "\\ud800"}', "not valid"),
        (b'{"url": "clip.mp4", "name": "summary.json/a"}', "results"),
        (b'{"url": "clip.mp4", "params": {"a": [1]}}', "params"),
        (b'{"url": "clip.mp4", "params": {"a": 1%s}}' % (b"0" * 30), "params"),
        (b'{"url": "clip.mp4", "params": {"every": 0}}', "graph.lua:4"),
        (b'{"url": "clip\\u0000.mp4"}', "NUL"),
    ],
)
def test_a_bad_source_is_refused(server, body, complaint):
    response = server.http.post("/sources", content=body)
    assert response.status_code == 422 and complaint in response.json()["detail"]
    assert server.sources() == {}


def test_a_body_saved_by_notepad(server):
    body = '{"url": "clip.mp4",\r\n "name": "entrée"}\r\n'.encode("utf-8-sig")
    assert server.http.post("/sources", content=body).json()["name"] == "entrée"


def test_results_and_their_filters(server):
    server.add("a"), server.add("b", every=2), server.add("c", every=5)
    with server.events(source=["a", "b"]) as events:
        records = [record for _, record in itertools.islice(events, 30)]
    assert {record["source"] for record in records} == {"a", "b"}
    frames = [record["frame"] for record in records if record["source"] == "a"]
    assert frames == sorted(set(frames))
    for record in records:
        check_boxes(record, record["frame"] % LOOP.frames)
    with server.events(source="a", events="true") as events:
        for _, record in itertools.islice(events, 3):
            assert record["events"] == [{"type": "tick"}] and record["frame"] % 5 == 0
    assert server.http.get("/results?events=perhaps").status_code == 422
    wait_for(lambda: server.metrics()["results_clients",] == 0)


def test_a_stalled_client_loses_records_and_is_told(server):
    before = server.metrics()["results_dropped_total",]
    server.add("small", every=5)
    # Large records, which soon fill the sockets' buffers.
    for name in ("large/1", "large/2", "large/3"):
        server.add(name, padding="x" * 60_000)
    with server.events() as stalled, server.events(source="small") as other:
        wait_for(lambda: server.metrics()["results_dropped_total",] > before, pause=0.2)
        server.wait_for_frames("large/1")
        assert all(name == "message" for name, _ in itertools.islice(other, 5))
        notice = next(data for name, data in stalled if name == "dropped")
        assert notice["records"] > 0
        assert next(stalled)[0] == "message"


def test_the_limit_on_clients(server):
    wait_for(lambda: server.metrics()["results_clients",] == 0)
    with contextlib.ExitStack() as stack:
        for _ in range(32):
            assert b" 200 " in stack.enter_context(server.connect("GET /results")).recv(100)
        assert server.http.get("/results").status_code == 429
    wait_for(lambda: server.metrics()["results_clients",] == 0)


def test_metrics(server):
    name = 'a "b" {c}'
    server.add(name, every=2)
    server.wait_for_frames(name, 5)
    metrics = server.metrics()
    assert metrics["source_frames_total", "processed", name] >= 5
    assert metrics["source_frames_total", "skipped", name] >= 4
    assert metrics["source_state", name, "running"] == 1
    assert metrics["source_state", name, "ended"] == metrics["source_reconnects_total", name] == 0
    assert metrics["source_frames_per_second", name] > 0
    count = metrics["source_latency_seconds_count", name]
    assert count == metrics["source_latency_seconds_bucket", "+Inf", name] >= 4
    assert metrics["source_latency_seconds_sum", name] > 0
    assert metrics["model_images_total", "shapes"] >= metrics["model_batches_total", "shapes"] > 0
    assert 0 < metrics["model_batch_fill", "shapes"] <= 1
    assert metrics["model_batch_seconds_total", "shapes"] > 0
    assert ("model_queued", "shapes") in metrics and metrics["process_open_fds",] > 0
    server.clear()
    assert not [key for key in server.metrics() if name in key]


def test_the_walls_boxes_belong_to_its_pictures(server):
    server.add("a")
    number = 0
    for _ in range(5):
        body = {"width": 320, "shown": {"a": number, "gone": 0}}
        index, _, jpeg = wait_for(
            lambda body=body: (
                (answer := server.http.post("/wall/pictures", json=body).content) != b"[]\n"
                and answer.partition(b"\n")
            )
        )
        [shot] = json.loads(index)
        assert shot["number"] > number and shot["size"] == len(jpeg)
        number, bgr = shot["number"], cv2.imdecode(np.frombuffer(jpeg, np.uint8), 1)
        columns = np.flatnonzero((bgr[..., 2] > 175).any(axis=0))
        shown = frame_index(LOOP, [columns[0], 0, columns[-1] + 1])
        assert shown == shot["record"]["frame"] % LOOP.frames


def test_snapshots_of_a_camera_that_comes_and_goes(server):
    camera = HttpCamera()
    server.add("cam", camera.url)
    missing = server.http.get("/sources/cam/snapshot.jpg")
    assert missing.status_code == 503 and "connecting" in missing.json()["detail"]
    with camera:
        server.wait_for_frames("cam")
        wait_for(lambda: server.http.get("/sources/cam/snapshot.jpg").status_code == 200)
    wait_for(lambda: server.sources()["cam"]["state"] == "reconnecting")
    last = server.http.get("/sources/cam/snapshot.jpg?width=5000")
    assert cv2.imdecode(np.frombuffer(last.content, np.uint8), 1).shape == (240, 320, 3)
    assert "last-modified" in last.headers
    assert server.http.get("/sources/cam/snapshot.jpg?width=0").status_code == 422


def test_passwords_are_shown_nowhere(server):
    secret = "s3cr"
    assert secret in PASSWORD
    dead = f"rtsp://user:{secret}@127.0.0.1:{free_port()}/a?password={secret}"
    with MediaMtx() as relay, Camera(relay.url("locked")):
        name = server.add(None, relay.url("locked", password=PASSWORD))
        other = server.add(None, dead)
        server.wait_for_frames(name)
        wait_for(lambda: server.sources()[other]["message"])
        with server.events() as events:
            seen = [str(next(events))]
        seen += [server.http.get(path).text for path in ("/sources", "/metrics", "/wall/state")]
        server.clear()
    for body in [
        {"url": dead, "name": 5},
        {"url": [dead]},
        {"url": dead, "name": dead},
        {"url": "clip.mp4", dead: 1},
        {"url": "clip.mp4", dead.removeprefix("rtsp://"): 1},
        {"url": dead.replace("rtsp", "ftp")},
        {"url": dead.removeprefix("rtsp://")},
        {"url": f"rtsp://user:{secret}"},
        {"url": dead, "params": {dead: None}},
        [dead],
    ]:
        response = server.http.post("/sources", json=body)
        assert response.is_client_error
        seen.append(response.text)
    seen.append(server.http.delete(f"/sources/{quote(dead, safe='')}").text)
    seen.append(server.http.get("/results", params={"events": dead}).text)
    assert "127.0.0.1" in server.log
    assert not [text for text in [*seen, server.log] if secret in text]


@pytest.mark.parametrize(
    ("format", "options"),
    [("PNG", {}), ("JPEG", {"quality": 100, "subsampling": 0}), ("WEBP", {"lossless": True})],
)
def test_a_single_image_is_turned_upright(server, format, options):
    from PIL import Image

    exif = Image.Exif()
    exif[0x0112], exif[0x011A] = 6, 72.0
    # The resolution becomes the camera's make, which should be text.
    sloppy = exif.tobytes().replace(b"\x01\x1a", b"\x01\x0f")
    content = encoded(np.rot90(LOOP.shown(7)), format, exif=sloppy, **options)
    record = server.http.post("/models/shapes/infer", content=content).json()
    assert (record["width"], record["height"]) == LOOP.size
    check_boxes(record, 7)


def test_single_images_beside_a_stream(server):
    server.add("a")

    def infer(index):
        return server.http.post("/models/shapes/infer", content=encoded(LOOP.shown(index))).json()

    with ThreadPoolExecutor(6) as pool:
        for index, record in enumerate(pool.map(infer, range(24))):
            check_boxes(record, index)


def test_16_bit_grey_is_scaled(running):
    from videoinfer.server.images import decode_image

    [rgb] = decode_image(encoded(np.full((4, 4), 0x8080, np.uint16))).planes
    assert (rgb == 128).all()


def test_bad_images(server):
    def status(content, model="shapes"):
        response = server.http.post(f"/models/{model}/infer", content=content)
        assert response.json()["detail"]
        return response.status_code

    good = encoded(LOOP.shown(0), "JPEG")
    assert status(good, "shape") == 404
    assert status(b"") == status(b"text") == status(encoded(LOOP.shown(0), "TIFF")) == 415
    assert status(good[: len(good) // 2]) == 422
    # The header alone makes these large: decoding would find them cut short.
    place = good.index(b"\xff\xc0") + 5
    for side in (8000, 12_000, 60_000):
        assert status(good[:place] + side.to_bytes(2) * 2 + good[place + 4 :]) == 413
    assert "Warning" not in server.log


def test_the_limit_on_waiting_images(server):
    def status():
        return server.http.post("/models/shapes/infer", content=encoded(LOOP.shown(0))).status_code

    with contextlib.ExitStack() as stack:
        for _ in range(8):
            head = "Content-Length: 9", "Expect: 100-continue"
            connection = stack.enter_context(server.connect("POST /models/shapes/infer", *head))
            assert b" 100 " in connection.recv(100)
        assert status() == 429
    wait_for(lambda: status() == 200)


def test_openapi_has_the_public_routes_alone(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    assert {f"{method} {path}" for path in paths for method in paths[path]} == {
        "get /healthz",
        "get /metrics",
        "get /sources",
        "post /sources",
        "patch /sources/{name}",
        "delete /sources/{name}",
        "get /models",
        "get /sources/{name}/snapshot.jpg",
        "get /results",
        "get /events",
        "get /search",
        "post /search",
        "get /search/appearances",
        "get /search/entry",
        "get /files/{path}",
        "post /graph/reload",
        "post /models/{name}/infer",
        "get /v2",
        "get /v2/health/live",
        "get /v2/health/ready",
        "get /v2/models/{name}",
        "get /v2/models/{name}/ready",
        "post /v2/models/{name}/infer",
    }
    body = paths["/sources"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    assert list(body["properties"]) == ["url", "name", "params", "drawings"]


def test_one_name_wanted_by_many_at_once(server):
    start = threading.Barrier(8)

    def add(_):
        start.wait()
        return server.http.post("/sources", json={"url": "clip.mp4", "name": "a"}).status_code

    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(add, range(8))) == [201] + [409] * 7


def test_200_sources_come_and_go(server):
    import psutil

    process = psutil.Process(server.process.pid)

    def churn(count, camera):
        for turn in range(count // 10):
            names = [server.add(f"{turn}/{n}", "clip.mp4" if n % 2 else camera.url, every=25)
                     for n in range(10)]  # fmt: skip
            server.wait_for_frames(names[-1], 0)
            server.http.post(
                "/wall/pictures", json={"width": 320, "shown": dict.fromkeys(names, 0)}
            )
            for name in names:
                assert server.http.delete(f"/sources/{name}").status_code == 204

    def held():
        return np.array([process.num_threads(), process.num_fds()])

    server.add("steady", every=5)
    with HttpCamera() as camera:
        churn(20, camera)
        server.wait_for_frames("steady", 5)
        before, memory = held(), process.memory_info().rss
        churn(200, camera)
        # A pool may yet start its second thread.
        wait_for(lambda: (held() <= before + 1).all())
    assert process.memory_info().rss < memory + 60e6
    server.wait_for_frames("steady")
    assert list(server.sources()) == ["steady"] and server.sources()["steady"]["failed"] == 0
