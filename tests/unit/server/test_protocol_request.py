import base64
import gzip
import json
import zlib

import numpy as np
import pytest

from videoinfer.server.errors import HttpError
from videoinfer.server.protocol import request
from videoinfer.server.protocol.request import decompress, parse_request

PIXELS = np.random.default_rng(0).integers(0, 256, (2, 5, 7, 3), np.uint8)
FILE = bytes(range(256))


def body(data=None, shape=(1, 1, 1, 3), datatype="UINT8", size=None, *, name="image", **further):
    tensor = {"name": name, "shape": list(shape), "datatype": datatype}
    tensor |= {} if data is None else {"data": data}
    tensor |= {} if size is None else {"parameters": {"binary_data_size": size}}
    return json.dumps({"inputs": [tensor]} | further).encode()


def binary(content, *arguments, size=None):
    header = body(None, *arguments, size=len(content) if size is None else size)
    return header + content, len(header)


@pytest.mark.parametrize("piece", [32, 33, 47, 2**15])
@pytest.mark.parametrize("data", [PIXELS.tolist(), PIXELS.ravel().tolist()], ids=["nested", "flat"])
def test_pixels_in_json_however_it_is_laid_out_and_cut(data, piece, monkeypatch):
    monkeypatch.setattr(request, "_PIECE_BYTES", piece)
    document = json.loads(body(data, PIXELS.shape, id='"data": [1]', outputs=None))
    for options in [{"separators": ",:"}, {"sort_keys": True}, {"indent": 0}]:
        text = json.dumps(document, **options)
        for content in (text.encode(), text.replace("\n", "\r\n").encode("utf-8-sig")):
            images, wanted = parse_request(content, None)
            assert np.array_equal(images, PIXELS) and wanted.id == '"data": [1]'


def test_only_the_tensors_own_data_are_its_pixels():
    document = {"parameters": {"data": [9, 9, 9]}} | json.loads(body([1, 2, 3]))
    [image], _ = parse_request(json.dumps(document).encode(), None)
    assert image.tolist() == [[[1, 2, 3]]]


def test_base64_as_tools_write_it():
    texts = base64.b64encode(FILE), base64.encodebytes(FILE), base64.urlsafe_b64encode(FILE)[:-2]
    texts += (b"data:image/png;base64," + texts[0],)
    files, _ = parse_request(body([text.decode() for text in texts], [4], "BYTES"), None)
    assert [file.tobytes() for file in files] == [FILE] * 4


def test_an_outputs_own_choice_outranks_the_requests():
    outputs = [{"name": "a"}, {"name": "b", "parameters": {"binary_data": False}}]
    parameters = {"binary_data_output": True, "priority": 1}
    _, wanted = parse_request(body([1, 2, 3], outputs=outputs, parameters=parameters), None)
    assert wanted.named == {"a": True, "b": False}


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (b"", "not valid"),
        (FILE, "not valid"),
        (b'{"x":' + b"[" * 100_000, "not valid"),
        (body([1, 2, 3], [1] * 5000), "one input"),
        (body([1, 2, 3], name="images"), "one input"),
        (body([1, 2, 3], (1, 1, 3)), "not UINT8 [1, 1, 3]"),
        (body([], (1, 0, 1, 3)), "not UINT8 [1, 0, 1, 3]"),
        (body([1, 2, 3], (-1, 1, 1, 3)), ">= 0"),
        (body([1, 2, 3], datatype="FP32"), "not FP32"),
        (body([1, 2, 3], (1, 10**18, 10**18, 3)), "but 3 values"),
        (body([], [65], "BYTES"), "at most 64 images"),
        (body(), "either data or"),
        (body([1, 2, 3], size=0), "either data or"),
        *((body([1, 2, odd]), "0 to 255") for odd in (256, -1, 0.5, "3", None, True, [])),
        (body("abc"), "0 to 255"),
        (body(PIXELS.transpose(0, 3, 1, 2).tolist(), PIXELS.shape), "nested as its shape"),
        (body(["a.jpg"], [1], "BYTES"), "base64"),
        (body([1], [1], "BYTES"), "base64"),
        (body(["AAAA"], [2], "BYTES"), "another number"),
        (body([1, 2, 3], outputs=[{"name": "a", "parameters": {"classification": 1}}]), "not supp"),
        (binary(b"abc", size=4), "3 bytes follow"),
        (binary(b"abcd"), "but 4 values"),
        (binary(FILE, [1], "BYTES"), "follows its length"),
        (binary(bytes(10**6), [1], "BYTES"), "another number"),
        ((binary(b"abc")[0], None), "Inference-Header-Content-Length"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_told_its_fault(given, cause):
    with pytest.raises(HttpError) as raised:
        parse_request(*given if isinstance(given, tuple) else (given, None))
    assert raised.value.status in (400, 413) and cause in str(raised.value)


def test_decompression_is_bounded(monkeypatch):
    monkeypatch.setattr(request, "MAX_BODY_BYTES", len(FILE))
    packed = gzip.compress(FILE)
    assert decompress(packed, "gzip") == decompress(zlib.compress(FILE), "deflate") == FILE
    for content, encoding, status in [
        (gzip.compress(FILE * 2), "gzip", 413),
        (packed[:-1], "gzip", 400),
        (packed * 2, "gzip", 400),
        (FILE, "gzip", 400),
        (packed, "br", 415),
    ]:
        with pytest.raises(HttpError) as raised:
            decompress(content, encoding)
        assert raised.value.status == status
