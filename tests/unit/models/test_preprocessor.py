"""`vi.Preprocessor`, for people who bring their own model."""

import runpy
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

import videoinfer as vi
from tests.conftest import ROOT
from tests.support.clips import COLOURS, Clip

NOISE = np.random.default_rng(0).integers(256, size=(48, 80, 3), dtype=np.uint8)


@pytest.fixture
def device(each_device):
    return each_device["device"]


def levels(buffer):
    return buffer.on_host().transpose(0, 2, 3, 1)


def test_frames_are_letterboxed_and_normalised(device):
    mean, std = (0.4, 0.5, 0.6), (0.2, 0.3, 0.4)
    prepare = vi.Preprocessor(40, channels="bgr", mean=mean, std=std, fill=10, device=device)
    buffer, to_frame = prepare([NOISE, NOISE.transpose(1, 0, 2)])
    expected = np.full((40, 40, 3), 10.0)
    expected[8:32] = cv2.resize(NOISE.astype("f4"), (40, 24))[..., ::-1]
    expected = (expected / 255 - mean) / std
    assert (buffer.shape, buffer.dtype, buffer.copies) == ((2, 3, 40, 40), "f4", 0)
    np.testing.assert_allclose(levels(buffer), [expected, expected.swapaxes(0, 1)], atol=0.002)
    np.testing.assert_allclose(to_frame @ [10, 20, 1], [[20, 24], [4, 40]])


def test_more_boxes_than_one_launch_takes(device):
    corners = np.random.default_rng(1).integers(0, 40, (300, 2))
    prepare = vi.Preprocessor((4, 6), resize="stretch", scale=1, dtype="float16", device=device)
    buffer, to_frame = prepare(NOISE, boxes=np.hstack([corners, np.add(corners, (6, 4))]))
    assert buffer.dtype == np.float16
    np.testing.assert_array_equal(levels(buffer), [NOISE[y : y + 4, x : x + 6] for x, y in corners])
    np.testing.assert_array_equal(to_frame[..., 2], corners)
    for nothing in prepare(NOISE, boxes=[]), prepare(NOISE, boxes=np.zeros((0, 4))), prepare([]):
        assert (nothing[0].on_host().shape, nothing[1].shape) == ((0, 3, 4, 6), (0, 2, 3))


@pytest.mark.parametrize("reader", ["same", "cpu"])
def test_decoded_frames_with_no_model(device, reader, tmp_path):
    clip = Clip(rotation=90, full_range=True)
    prepare = vi.Preprocessor(8, resize="stretch", scale=1, device=device)
    options = {"every": 2, "images": True, "device": device if reader == "same" else reader}
    results = list(vi.run(clip.write(tmp_path / "a.mp4"), model=None, **options))
    assert [(result.frame, len(result.objects)) for result in results] == [(0, 0), (2, 0), (4, 0)]
    for result in results:
        buffer, _ = prepare(result.image, boxes=list(clip.boxes(result.frame).values()))
        np.testing.assert_allclose(levels(buffer)[:, 4, 4], list(COLOURS.values()), atol=4)
        if reader == "same":
            on_cpu, _ = vi.Preprocessor(8, device="cpu")(result.image)
            here, _ = vi.Preprocessor(8, device=device)(result.image)
            np.testing.assert_allclose(on_cpu.on_host(), here.on_host(), atol=0.001)


@pytest.mark.parametrize("kind", ["pageable", "pinned", "mapped", "device", "unified"])
def test_into_a_buffer_of_the_callers(device, kind):
    prepare = vi.Preprocessor((48, 80), scale=1, device=device)
    out = vi.Buffer((2, 3, 48, 80), kind=kind, device=device)
    out.on_host(write=True)[:] = -1
    assert prepare(NOISE, out=out)[0] is out
    np.testing.assert_array_equal(levels(out), [NOISE, np.full(NOISE.shape, -1)])
    out.on_host(write=True)[:] = -1
    before = out.copies
    prepare(np.stack([~NOISE, NOISE]), out=out)
    assert out.copies == before
    np.testing.assert_array_equal(levels(out), [~NOISE, NOISE])


def test_threads_share_one(device):
    prepare = vi.Preprocessor((48, 80), scale=1, device=device)
    frames = [NOISE + np.uint8(step) for step in range(40)]
    with ThreadPoolExecutor(4) as pool:
        found = [levels(buffer)[0] for buffer, _ in pool.map(prepare, frames)]
    np.testing.assert_array_equal(found, frames)


def test_the_example_with_a_model_of_ones_own(device, videos, colour_model, capsys):
    example = runpy.run_path(f"{ROOT}/examples/own_model.py")
    example["main"](colour_model, videos.folder / "gate/b.mp4", device)
    assert [line.split(":")[0] for line in capsys.readouterr().out.splitlines()] == [
        f"b.mp4 {frame}" for frame in (0, 6, 12)
    ]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: vi.Preprocessor(1), "size cannot be"),
        (lambda: vi.Preprocessor(None), "size is a side"),
        (lambda: vi.Preprocessor(8, confidence=0.5), "unknown option 'confidence'"),
        (lambda: vi.Preprocessor(8, resize="fit"), "choose from .*center_crop"),
        (lambda: vi.Preprocessor(8, dtype="int8"), "float32, float16 or uint8"),
        (lambda: vi.Preprocessor(8)(None), "images=True"),
        (lambda: vi.Preprocessor(8)(NOISE / 255), "expected a uint8"),
        (lambda: vi.Preprocessor(8)([NOISE] * 2, boxes=[[0, 0, 1, 1]]), "in one frame"),
        (lambda: vi.Preprocessor(8)(NOISE, boxes=[0, 0, 1, 1]), r"\(n, 4\), not \(4,\)"),
        (lambda: vi.Preprocessor(8)(NOISE, boxes=[[9, 9, 4, 4]]), "in that order"),
        (lambda: vi.Preprocessor(8)(NOISE, boxes=[[0, 0, np.nan, 4]]), "finite"),
        (lambda: vi.Preprocessor(8)(NOISE, out=vi.Buffer((1, 3, 8, 9))), "out must be"),
        (lambda: vi.Preprocessor(8)([NOISE] * 2, out=vi.Buffer((1, 3, 8, 8))), "out must be"),
        (lambda: vi.Preprocessor(8)(NOISE, out=vi.Buffer((1, 3, 8, 8), "f2")), "out must be"),
        (lambda: vi.Preprocessor(8)(NOISE, out=np.zeros((1, 3, 8, 8), "f4")), "a ndarray"),
        (lambda: next(vi.run("examples", model=None)), "images=True"),
        (lambda: next(vi.run("examples", model=None, images=True, track=True)), "need a model"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(vi.SettingsError, match=message):
        call()
