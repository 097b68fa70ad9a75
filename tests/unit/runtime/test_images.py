"""Results that carry their frames."""

import gc
import runpy
from importlib.util import find_spec

import numpy as np
import pytest
from PIL import Image

import videoinfer as vi
from tests.conftest import ROOT, need
from tests.support.clips import COLOURS, Clip


def test_only_on_request(videos, shapes_model):
    assert [r.image for r in vi.run(videos.folder / "a.mp4", model=shapes_model)] == [None] * 40


@pytest.mark.parametrize(
    "clip",
    [
        Clip(),
        Clip(rotation=90, mirrored=True),
        Clip(full_range=True, standard="bt601", pixel_aspect=2),
    ],
    ids=["plain", "turned", "full-range-wide"],
)
def test_rgb_and_planes_outlive_the_pipeline(each_device, clip, shapes_model, tmp_path):
    path = clip.write(tmp_path / "a.mp4")
    results = list(vi.run(path, model=shapes_model, every=2, images=True, **each_device))
    gc.collect()
    assert len(results) == 3
    for result in results:
        image, rgb = result.image, np.asarray(result.image)
        assert (rgb.shape, rgb.dtype) == ((240, 320, 3), np.uint8)
        assert np.percentile(np.abs(rgb - clip.shown(result.frame).astype(int)), 97) <= 3
        luma, *chroma = (p.get() if hasattr(p, "get") else p for p in image.planes)
        for label, (x0, y0, x1, y1) in clip.boxes(result.frame).items():
            x, y, _ = (image.to_stored @ [(x0 + x1) / 2, (y0 + y1) / 2, 1]).astype(int)
            stored = np.hstack([luma[y, x], *(plane[y // 2, x // 2] for plane in chroma), 1])
            np.testing.assert_allclose(image.to_rgb @ stored, COLOURS[label], atol=4)


def test_planes_are_no_copy_on_the_cpu(videos, shapes_model):
    [result, *_] = vi.run(videos.folder / "a.mp4", model=shapes_model, images=True, device="cpu")
    assert np.shares_memory(np.from_dlpack(result.image.planes[0]), result.image.planes[0])


def test_planes_are_no_copy_on_a_gpu(cuda, videos, shapes_model):
    import torch

    options = {"images": True, "require_zero_copy": True, **cuda}
    [result, *_] = vi.run(videos.folder / "a.mp4", model=shapes_model, **options)
    luma = result.image.planes[0]
    tensor, pointer = torch.from_dlpack(luma), luma.__cuda_array_interface__["data"][0]
    assert tensor.is_cuda and tensor.data_ptr() == pointer == result.image._picture.pointers[0]
    with pytest.raises(vi.DeviceError, match="zero copy"):
        result.image.to_array()
    del result, luma
    gc.collect()
    assert tensor.shape == (240, 320, 1) and tensor[0, 0, 0].item() == pytest.approx(126, abs=1)


def test_the_example_with_supervision(videos, shapes_model, tmp_path):
    need(find_spec("supervision"), "supervision is not installed")
    example = runpy.run_path(f"{ROOT}/examples/with_supervision.py")
    example["main"](videos.folder / "gate/b.mp4", shapes_model, tmp_path)
    clip, drawn = videos.clips["gate/b.mp4"], np.array(Image.open(tmp_path / "b.mp4.12.jpg"), int)
    x0, y0, x1, y1 = clip.boxes(12)["rectangle"]
    np.testing.assert_allclose(drawn[(y0 + y1) // 2, x0 + 20], COLOURS["rectangle"], atol=8)
    assert np.abs(drawn - clip.shown(12))[y0 - 15 : y0 - 5, x0:x1].mean() > 20
