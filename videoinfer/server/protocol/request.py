"""Reads the body of an inference request.

Note [Pixels in JSON]: a 720p frame is a list of nearly three million numbers. Parsed in one call,
it would hold the GIL while cameras drop frames, and take many times its size in memory. So the list
is cut out of the document, and read in small pieces with a pause after each.
"""

import binascii
import codecs
import math
import re
import time
import zlib
from dataclasses import dataclass
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta, Raw, Struct

from ..errors import HttpError
from ..images import MAX_IMAGE_BYTES, ImageData

MAX_BODY_BYTES = 64 * 2**20
MAX_IMAGES = 64
# Of the JSON without the tensor's numbers: how far in they may begin, and how many values it has.
_MAX_HEADER_BYTES, _MAX_VALUES = 2**16, 2**12
_PIECE_BYTES, _PAUSE_SECONDS = 2**15, 0.0002
_DATA = re.compile(rb'"data"\s*:\s*(?=\[)')
# Stands in for the list that is cut out.
_CUT = b"[-0]"
_NO_BRACKETS, _NOT_URL_SAFE = bytes.maketrans(b"[]", b"  "), bytes.maketrans(b"-_", b"+/")
_SHAPES = "BYTES [n] of image files, or UINT8 [n, height, width, 3] of RGB"


class _Parameters(Struct, frozen=True):
    """Those of a request, an input or an output that matter here. Others are only hints."""

    binary_data_size: int | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    shared_memory_region: str | None = None
    classification: int = 0


class _Output(Struct):
    """A tensor that is asked for."""

    name: str
    parameters: _Parameters | None = None


class _Input(_Output, kw_only=True):
    """A tensor that is sent."""

    shape: Annotated[list[Annotated[int, Meta(ge=0)]], Meta(max_length=16)]
    datatype: str
    data: Raw = Raw()


class _Header(Struct):
    """The JSON of a request."""

    inputs: list[_Input]
    id: str | None = None
    parameters: _Parameters | None = None
    outputs: list[_Output] | None = None


@dataclass(frozen=True)
class WantedOutputs:
    """What a request says about its response.

    Attributes:
        named: For each output that it names, whether that is to be binary. If none, it wants all.
        are_binary: Whether the outputs are to be binary if it names none.
    """

    id: str | None
    named: dict[str, bool]
    are_binary: bool


def _bad(message: str) -> HttpError:
    return HttpError(400, message)


def decompress(body: bytes, encoding: str) -> bytes:
    if encoding not in ("gzip", "deflate"):
        raise HttpError(415, "Content-Encoding may be gzip or deflate")
    # It then takes the header of either.
    stream = zlib.decompressobj(zlib.MAX_WBITS | 32)
    try:
        content = stream.decompress(body, MAX_BODY_BYTES + 1)
    except zlib.error as error:
        raise _bad(f"the body is not valid {encoding}: {error}") from None
    if len(content) > MAX_BODY_BYTES:
        raise HttpError(413, f"the body may have at most {MAX_BODY_BYTES:,} bytes, decompressed")
    if not stream.eof or stream.unused_data:
        raise _bad(f"the body is not one whole {encoding} stream")
    return content


def parse_request(body: bytes, json_bytes: int | None) -> tuple[list[ImageData], WantedOutputs]:
    """`json_bytes` is where any binary data begins. The images may be views of the body."""
    try:
        header = _parse_json(body, json_bytes or len(body))
    except HttpError:
        if not (json_bytes and body.endswith(b"}")):
            raise
        # tritonclient leaves the length in the caller's dict of headers, for the next request.
        header, json_bytes = _parse_json(body, len(body)), None
    if [tensor.name for tensor in header.inputs] != ["image"]:
        raise _bad(f"there must be one input, named image: {_SHAPES}")
    [tensor], outputs = header.inputs, header.outputs or []
    for own in filter(None, (each.parameters for each in (tensor, *outputs))):
        if own.shared_memory_region or own.classification:
            raise _bad("the extensions for shared memory and classification are not supported")
    binary = np.frombuffer(body, np.uint8)[json_bytes or len(body) :]
    are_binary = bool(header.parameters and header.parameters.binary_data_output)
    choices = {own.name: (own.parameters or _Parameters()).binary_data for own in outputs}
    named = {name: are_binary if choice is None else choice for name, choice in choices.items()}
    return _images(tensor, binary), WantedOutputs(header.id, named, are_binary)


def _parse_json(body: bytes, end: int) -> _Header:
    """See Note [Pixels in JSON]."""
    start = stop = end = min(end, len(body))
    if found := _DATA.search(body, 0, min(end, _MAX_HEADER_BYTES)):
        ends = (body.find(sign, found.end(), end) for sign in (b'"', b"}"))
        last = body.rfind(b"]", found.end(), min((at for at in ends if at >= 0), default=end))
        if last >= 0:
            start, stop = found.end(), last + 1
    text = body[:end] if start == stop else body[:start] + _CUT + body[stop:end]
    if text.count(b",") > _MAX_VALUES:
        raise _bad(f"the request must be JSON with one input, named image: {_SHAPES}")
    try:
        header = msgspec.json.decode(text.removeprefix(codecs.BOM_UTF8), type=_Header)
    except msgspec.ValidationError as error:
        raise _bad(f"the request is not valid: {error!s:.200}") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise _bad(
            f"the request is not valid: {error!s:.200}. It must be JSON, whose length is in "
            "Inference-Header-Content-Length if binary data follows."
        ) from None
    for tensor in header.inputs:
        # The list may have belonged to another key of that name.
        if start < stop and tensor.data == Raw(_CUT):
            tensor.data = Raw(memoryview(body)[start:stop])
    return header


def _images(tensor: _Input, binary: ImageData) -> list[ImageData]:
    shape, size = tensor.shape, tensor.parameters.binary_data_size if tensor.parameters else None
    are_files = tensor.datatype == "BYTES" and len(shape) == 1
    if not (are_files or (tensor.datatype == "UINT8" and shape[3:] == [3] and all(shape[1:]))):
        raise _bad(f"image must be {_SHAPES}, not {tensor.datatype:.20} {shape}")
    if shape[0] > MAX_IMAGES:
        raise HttpError(413, f"a request may have at most {MAX_IMAGES} images")
    if (size or 0) != len(binary):
        raise _bad(f"binary_data_size is {size}, but {len(binary):,} bytes follow the JSON")
    if (size is None) != (len(tensor.data) > 0):
        raise _bad("image must have either data or the parameter binary_data_size")
    if are_files:
        files = _from_base64(tensor.data) if size is None else _split(binary)
        if len(files) != shape[0]:
            raise _bad(f"image has the shape {shape}, but another number of files")
        if any(len(file) > MAX_IMAGE_BYTES for file in files):
            raise HttpError(413, f"an image file may have at most {MAX_IMAGE_BYTES:,} bytes")
        return files
    values = _from_numbers(memoryview(tensor.data), shape) if size is None else binary
    if len(values) != math.prod(shape):
        raise _bad(f"image has the shape {shape}, but {len(values):,} values")
    return list(values.reshape(shape)) if len(values) else []


def _split(binary: ImageData) -> list[ImageData]:
    files: list[ImageData] = []
    while len(binary) and len(files) <= MAX_IMAGES:
        end = 4 + int.from_bytes(binary[:4].tobytes(), "little")
        if end > len(binary):
            raise _bad("in binary BYTES, each file follows its length in 4 little-endian bytes")
        files.append(binary[4:end])
        binary = binary[end:]
    return files


def _from_base64(data: Raw) -> list[ImageData]:
    try:
        texts = msgspec.json.decode(data, type=list[str])
        return [np.frombuffer(_decode_base64(text), np.uint8) for text in texts]
    except (msgspec.DecodeError, ValueError):
        raise _bad("in JSON, BYTES must be a list with each file in base64") from None


def _decode_base64(text: str) -> bytes:
    """Of either alphabet, with or without padding and the line breaks that tools add."""
    if text.startswith("data:"):
        # As a browser's canvas or FileReader gives it.
        text = text.partition(";base64,")[2]
    plain = text.encode("ascii").translate(_NOT_URL_SAFE, b"\r\n=")
    return binascii.a2b_base64(plain + b"=" * (-len(plain) % 4), strict_mode=True)


def _from_numbers(text: memoryview, shape: list[int]) -> ImageData:
    """See Note [Pixels in JSON]."""
    values, rest, opened = bytearray(), b"", 0
    try:
        for start in range(0, len(text), _PIECE_BYTES):
            piece = bytes(text[start : start + _PIECE_BYTES])
            opened += piece.count(b"[")
            whole, rest = rest + piece.translate(_NO_BRACKETS), b""
            if start + _PIECE_BYTES < len(text):
                whole, rest = whole.rsplit(b",", 1)
                time.sleep(_PAUSE_SECONDS)
            values += bytes(msgspec.json.decode(b"[%b]" % whole, type=list[int]))
    except (msgspec.DecodeError, ValueError):
        raise _bad("in JSON, UINT8 must be a list of whole numbers from 0 to 255") from None
    # Lists of channels, rows and columns would have the right length, and give a wrong picture.
    if opened not in (1, sum(math.prod(shape[:depth]) for depth in range(len(shape)))):
        raise _bad(f"the data must be flat, or nested as its shape {shape} says")
    return np.frombuffer(values, np.uint8)
