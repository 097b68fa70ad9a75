"""The Open Inference Protocol, through NVIDIA's client."""

import asyncio
import base64
import io
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

import videoinfer as vi
from tests.conftest import need
from tests.support import networks
from tests.support.cameras import LOOP
from tests.support.serving import TOKEN, Server
from tests.support.waiting import wait_for
from videoinfer.sinks.jsonl import encode_result

CLASSIFIER = "tint/nörth 50% #?"
# Of the cascade, the first two classes have one name. A camera's params choose a threshold.
SCRIPT = """
local tint = vi.model { file = "colour.onnx", name = "%s", names = { "warm", "warm", "cold" }, top_k = 2 }
local look = vi.model { file = "look.onnx" }
function graph(stream)
  local shapes = vi.model { file = "shapes.onnx", size = 160, confidence = stream.params.confidence }
  stream:infer(shapes, { every = 5 }):infer(tint):infer(look)
end
"""  # noqa: E501
WAITING_SCRIPT = """
function graph(stream)
  stream:infer(vi.model { file = %s, batch_size = 2, batch_timeout_seconds = 10 })
end
"""
FRAMES = np.stack([LOOP.shown(0), np.zeros_like(LOOP.shown(0)), LOOP.shown(9)])
GREEN = np.full((30, 20, 3), (0, 200, 90), np.uint8)
# Of different sizes, and so of different input sizes.
PICTURES = [*FRAMES[:2], np.rot90(FRAMES[2]), GREEN]


def png(rgb):
    Image.fromarray(rgb).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def read(connection):
    answer = b""
    while not answer.endswith(b"}") and (more := connection.recv(4096)):
        answer += more
    return answer


def headers():
    return {"Authorization": f"Bearer {TOKEN}"}


@pytest.fixture(scope="module")
def triton():
    need(find_spec("tritonclient"), "tritonclient is not installed")
    import tritonclient.http

    return tritonclient.http


@pytest.fixture(scope="module")
def site(tmp_path_factory, shapes_model, colour_model):
    folder = tmp_path_factory.mktemp("protocol")
    shutil.copy(shapes_model, folder / "shapes.onnx")
    shutil.copy(colour_model, folder)
    networks.save(networks.texture_embedder(), folder / "look.onnx")
    (folder / "graph.lua").write_text(SCRIPT % CLASSIFIER)
    LOOP.write(folder / "clip.mp4")
    return folder


def serve(site, logs, *flags, **options):
    flags += "--graph", site / "graph.lua", "--files", site, "--device", "cpu"
    return Server(logs, *flags, token=TOKEN, **options)


@pytest.fixture(scope="module")
def server(site):
    constants = {
        # Room for three frames, so that requests have to wait for it.
        "videoinfer.server.images._MAX_WAITING_PIXELS": FRAMES.size // 3,
        "videoinfer.server.image_requests.MAX_WAITING_BYTES": 2**25,
    }
    with serve(site, site, constants=constants) as server:
        yield server


@pytest.fixture
def client(triton, server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}", concurrency=64) as client:
        yield client


def expected(site, name, images):
    file, settings = {
        "shapes": ("shapes.onnx", {"size": 160}),
        "look": ("look.onnx", {}),
        CLASSIFIER: ("colour.onnx", {"names": ["warm", "warm", "cold"], "top_k": 2, "name": name}),
    }[name]
    with vi.Model(site / file, device="cpu", **settings) as model:
        return [model.commit(image).result() for image in images]


def inputs(triton, images, *, binary=True):
    """UINT8 for an array, and otherwise BYTES."""
    if not isinstance(images, np.ndarray):
        files = [own if isinstance(own, bytes) else png(own) for own in images]
        images = np.array(files if binary else list(map(base64.b64encode, files)), object)
    datatype = "BYTES" if images.dtype == object else "UINT8"
    tensor = triton.InferInput("image", list(images.shape), datatype)
    return [tensor.set_data_from_numpy(images, binary_data=binary)]


def tensors_of(name, images, results):
    if name == "look":
        return {"embedding": [r.attributes[name]["embedding"].tolist() for r in results]}
    if name == "shapes":
        found = [
            (index, r.objects[n]) for index, r in enumerate(results) for n in range(len(r.objects))
        ]
        return {
            "boxes": [own.xyxy[0].tolist() for _, own in found],
            "scores": [own.confidence[0] for _, own in found],
            "class_ids": [own.class_id[0] for _, own in found],
            "image_index": [index for index, _ in found],
        }
    means = [image.mean(axis=(0, 1)) for image in images]
    return {
        "scores": [np.float32(own["score"]) for r in results for own in r.attributes[name]["top"]],
        "class_ids": [index for mean in means for index in np.argsort(-mean, stable=True)[:2]],
        "image_index": [index for index in range(len(results)) for _ in range(2)],
    }


@pytest.mark.parametrize("binary", [True, False], ids=["binary", "json"])
@pytest.mark.parametrize(
    "name", ["shapes", CLASSIFIER, "look"], ids=["detect", "classify", "embed"]
)
def test_results_are_those_of_a_model(triton, client, site, name, binary):
    described = client.get_model_metadata(name, headers=headers())
    outputs = [triton.InferRequestedOutput(own["name"], binary) for own in described["outputs"]]
    pixels, files = FRAMES[:, ::2, ::2], PICTURES
    if name == CLASSIFIER:
        files = [GREEN, GREEN[:9, :, ::-1], np.roll(GREEN, -1, axis=2)]
        pixels = np.stack(files[::2])
    for images in (files, pixels, pixels[1:2], [], pixels[:0]):
        given = inputs(triton, images, binary=binary)
        answer = client.infer(name, given, "1", outputs, "ticket", headers=headers())
        assert (answer.get_response()["id"], answer.get_response()["model_name"]) == (
            "ticket",
            name,
        )
        results = expected(site, name, images)
        records = [json.loads(own) for own in answer.as_numpy("record")]
        assert records == [json.loads(encode_result(result)) for result in results]
        tensors = tensors_of(name, images, results)
        assert [own["name"] for own in described["outputs"]] == ["record", *tensors]
        for own in described["outputs"][1:]:
            found = answer.get_output(own["name"])
            assert (found["datatype"], found["shape"][1:]) == (own["datatype"], own["shape"][1:])
            assert ("data" in found) != binary
            assert answer.as_numpy(own["name"]).tolist() == tensors[own["name"]]


def test_health_metadata_and_chosen_outputs(triton, client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.get_server_metadata(headers())["extensions"] == ["binary_tensor_data"]
    for name, version, is_ready in [
        (CLASSIFIER, "", 1),
        ("look", "1", 1),
        ("look", "2", 0),
        ("x", "", 0),
    ]:
        assert client.is_model_ready(name, version, headers()) == is_ready
    outputs = [triton.InferRequestedOutput("scores", False), triton.InferRequestedOutput("boxes")]
    # The client leaves the first request's headers in the dict.
    reused = headers()
    for binary in (True, False):
        given = inputs(triton, PICTURES[:1], binary=binary)
        answer = client.infer("shapes", given, outputs=outputs, headers=reused)
        assert [own["name"] for own in answer.get_response()["outputs"]] == ["scores", "boxes"]
        assert len(answer.as_numpy("boxes")) == len(answer.as_numpy("scores")) > 0


def test_64_clients_of_each_kind_beside_a_camera(triton, server, client, site):
    from tritonclient.http import aio

    requests = [inputs(triton, FRAMES[n : n + 1]) for n in range(3)] + [
        inputs(triton, PICTURES[2:3])
    ]
    boxes = [
        result.objects.xyxy.tolist() for result in expected(site, "shapes", [*FRAMES, PICTURES[2]])
    ]

    def start(client_call):
        for n in range(64):
            algorithm = (None, "gzip", "deflate")[n % 3]
            options = {f"{way}_compression_algorithm": algorithm for way in ("request", "response")}
            yield client_call("shapes", requests[n % 4], headers=headers(), **options)

    async def gathered():
        async with aio.InferenceServerClient(f"127.0.0.1:{server.port}") as own:
            return await asyncio.gather(*start(own.infer))

    server.wait_for_frames(server.add("gate"), 1)
    answers = [own.get_result() for own in list(start(client.async_infer))] + asyncio.run(
        gathered()
    )
    assert [answer.as_numpy("boxes").tolist() for answer in answers] == boxes * 32
    server.clear()


def test_the_client_can_read_every_refusal(triton, client):
    def refusal(images, name="shapes", **options):
        with pytest.raises(triton.InferenceServerException) as raised:
            client.infer(name, inputs(triton, images), **{"headers": headers()} | options)
        return f"{raised.value.status()} {raised.value.message()}"

    # These are refused long before they have been sent.
    assert refusal(np.zeros((1, 2000, 2000, 3), np.uint8), headers={}).startswith("401 send")
    assert refusal(np.zeros((2, 4000, 3000, 3), np.uint8)).startswith("413 the body may")
    assert refusal(np.zeros((1, 4000, 3000, 3), np.uint8)).startswith("429 requests of")
    assert refusal([bytes(20 * 2**20 + 1)]).startswith("413 an image file")
    assert refusal([GREEN, b"text", GREEN]).startswith("415 image 1: ")
    assert refusal([GREEN, png(FRAMES[0])[:200]]).startswith("422 image 1: the image is damaged")
    assert refusal([GREEN], "shape") == "404 unknown model 'shape'; did you mean 'shapes'?"
    assert refusal([GREEN], outputs=[triton.InferRequestedOutput("box")]).startswith("400 unknown")
    # Nothing has kept the room that it held.
    assert client.infer("shapes", inputs(triton, FRAMES), headers=headers())


def test_every_error_has_the_protocols_form(server):
    for route, given, status in [
        ("GET /v2", {"authorization": ""}, 401),
        ("GET /v2/health/live", {"origin": "http://example.test"}, 403),
        ("GET /v2/nothing", {}, 404),
        ("GET /v2/models/shapes/config", {}, 404),
        ("POST /v2/models/shapes/versions/2/infer", {}, 404),
        ("GET /v2/models/shapes/infer", {}, 405),
        ("DELETE /v2", {}, 405),
        ("POST /v2/models/shapes/infer", {}, 400),
        ("POST /v2/models/shapes/infer", {"inference-header-content-length": "-1"}, 400),
        ("POST /v2/models/shapes/infer", {"content-encoding": "br"}, 415),
    ]:
        response = server.http.request(*route.split(), headers=given)
        assert (response.status_code, list(response.json())) == (status, ["error"]), route
    assert list(server.http.get("/v2x").json()) == ["detail"]


def test_the_example_of_the_manual(triton, server, tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs/reference/protocol.md").read_text()
    [code] = re.findall(r"^```python\n(.*?)^```$", page, re.MULTILINE | re.DOTALL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VIDEOINFER_TOKEN", TOKEN)
    Image.fromarray(FRAMES[0]).save("street.jpg", quality=100, subsampling=0)
    exec(code.replace("8000", str(server.port)).replace("yolov8n", "shapes"), {})
    assert len(capsys.readouterr().out.splitlines()) == len(LOOP.boxes(0))


def test_workers_with_two_models_of_one_name_and_a_reload(triton, site, tmp_path):
    site = shutil.copytree(site, tmp_path / "site")
    with (
        serve(site, tmp_path, "--workers", 2) as server,
        triton.InferenceServerClient(f"127.0.0.1:{server.port}", concurrency=4) as client,
    ):

        def counts(name):
            given = inputs(triton, FRAMES[:1])
            answers = [client.async_infer(name, given, headers=headers()) for _ in range(4)]
            return {len(answer.get_result().as_numpy("boxes")) for answer in answers}

        found = len(expected(site, "shapes", FRAMES[:1])[0].objects)
        assert counts("shapes") == {found}
        # With no camera, either worker serves while the other hangs, also after a reload.
        server.http.post("/graph/reload").raise_for_status()
        ask = partial(server.http.post, "/models/look/infer", content=png(GREEN))
        for worker in psutil.Process(server.process.pid).children():
            with ThreadPoolExecutor(2) as pool, ExitStack() as stack:
                worker.suspend()
                stack.callback(worker.resume)
                answers = as_completed([pool.submit(ask), pool.submit(ask)], timeout=60)
                assert next(answers).result().status_code == 200
        server.add("usual")
        server.add("strict", confidence=1.0)
        assert (counts("shapes"), counts("shapes~2")) == ({found}, {0})
        (site / "graph.lua").write_text(SCRIPT % "renamed")
        server.http.post("/graph/reload").raise_for_status()
        assert client.is_server_ready() and not client.is_model_ready(CLASSIFIER, "", headers())
        answer = client.infer("renamed", inputs(triton, [GREEN], binary=False), headers=headers())
        assert answer.as_numpy("class_ids").tolist() == [1, 2]


def test_a_connection_too_many_and_a_stop_during_a_request(site, tmp_path):
    # The image waits for a batch that never fills.
    script = tmp_path / "graph.lua"
    script.write_text(WAITING_SCRIPT % json.dumps(str(site / "colour.onnx")))
    constants = {"videoinfer.server.http._MAX_CONNECTIONS": 2}
    tensor = {"name": "image", "datatype": "UINT8", "shape": [1, 1, 1, 3], "data": [1, 2, 3]}
    body = json.dumps({"inputs": [tensor]}).encode()
    with (
        Server(tmp_path, "--graph", script, "--device", "cpu", constants=constants) as server,
        server.connect("POST /v2/models/colour/infer", f"Content-Length: {len(body)}") as waiting,
    ):
        waiting.sendall(body)
        wait_for(lambda: server.metrics()["model_queued", "colour"])
        with server.connect("GET /v2") as refused:
            assert re.fullmatch(rb'HTTP/1.1 503 .*{"error":.* connections"}', read(refused), re.S)
        assert server.stop() == 0
        assert re.fullmatch(rb'HTTP/1.1 503 .*{"error":.* stopping"}', read(waiting), re.S)
