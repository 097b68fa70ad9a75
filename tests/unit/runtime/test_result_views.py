"""Results drawn, printed and handed to supervision, and the images that `commit` takes."""

import io
import pickle

import numpy as np
import pytest
import supervision as sv
from PIL import Image

import videoinfer as vi
from tests.support.clips import Clip
from videoinfer.results import join_objects, mask_from_window, plain_objects

CLIP = Clip(frames=3)
RGB = CLIP.shown(0)


@pytest.fixture
def model(shapes_model):
    with vi.Model(shapes_model, device="cpu", images=True) as model:
        yield model


def test_a_frame_is_committed_where_it_lies(each_device, shapes_model, tmp_path):
    path = Clip(frames=2, rotation=90, pixel_aspect=2).write(tmp_path / "a.mp4")
    results = list(vi.run(path, model=shapes_model, images=True, **each_device))
    with vi.Model(shapes_model, images=True, **each_device) as model:
        again = [model.commit(result.image).result() for result in results]
    for device in (model._device, results[0].image._converter.device):
        assert not device.copies.totals()["pixels_to_host"]["bytes"]
    assert not model._device.copies.totals()["pixels_to_device"]["bytes"]
    with vi.Model(shapes_model, device="cpu", images=True) as on_cpu:
        again.append(on_cpu.commit(results[-1].image).result())
    for result, own in zip([*results, results[-1]], again, strict=True):
        assert len(own.objects) == 2 and own.draw().size == (result.width, result.height)
        np.testing.assert_allclose(own.objects.xyxy, result.objects.xyxy, atol=0.5)


def test_files_and_pillows_images_are_read_upright(model, tmp_path):
    exif, path = Image.Exif(), tmp_path / "a.png"
    exif[0x0112] = 6
    Image.fromarray(np.rot90(RGB)).save(path, exif=exif)
    plain, expected = Image.fromarray(RGB), model.commit(RGB).result().objects.xyxy
    with Image.open(path) as sideways:
        for image in (path, str(path), path.read_bytes(), sideways, plain, plain.convert("RGBA")):
            np.testing.assert_array_equal(model.commit(image).result().objects.xyxy, expected)


def test_what_is_no_image_is_refused_with_the_reason(model):
    for given, message in [
        (None, "images=True"),
        ("missing.jpg", "missing.jpg: cannot read it"),
        ("https://ann:secret@camera/a.jpg", "^an image is not fetched[^@]*$"),
    ]:
        with pytest.raises(vi.SettingsError, match=message):
            model.commit(given)


def test_a_result_has_its_picture_only_on_request(model, shapes_model):
    kept = model.commit(RGB[:239, :319]).result()
    assert Image.open(io.BytesIO(kept._repr_png_())).size == (319, 239)
    np.testing.assert_array_equal(kept.image, RGB[:239, :319])
    with vi.Model(shapes_model, device="cpu") as plain:
        bare = plain.commit(kept.image).result()
    assert repr(pickle.loads(pickle.dumps(bare))) == repr(bare) == repr(kept)
    assert bare.image is None and bare._repr_png_() is None
    assert "images=True" in bare._repr_mimebundle_()["text/plain"]
    with pytest.raises(vi.SettingsError, match="images=True"):
        bare.draw()


def test_it_is_drawn_as_the_video_is_and_stays_covered(model, shapes_model, tmp_path):
    def middle(index):
        x, y = np.reshape(CLIP.boxes(index)["rectangle"], (2, 2)).mean(axis=0).astype(int)
        return np.s_[y - 8 : y + 8, x - 8 : x + 8]

    class Marked(Clip):
        def shown(self, index):
            rgb = super().shown(index)
            rgb[middle(index)][np.arange(16) % 4 < 2] = 255
            return rgb

    def graph(stream):
        stream.infer(shapes_model).zone(name="left", points=[(0, 0), (0.1, 0), (0.1, 1), (0, 1)])

    def stripes(picture):
        inside = np.array(picture, int)[middle(0)][..., 1]
        return np.abs(inside[2:] - inside[:-2]).mean()

    path, options = Marked(frames=3).write(tmp_path / "a.mp4"), {"images": True, "device": "cpu"}
    result, *_ = vi.run(path, graph=graph, video=tmp_path, pixelate="rectangle", **options)
    written, *_ = vi.run(tmp_path / "a.mp4.annotated.mp4", model=None, **options)
    drawn, clear = np.array(result.draw(), int), result.image.to_array()
    difference = np.abs(drawn - written.image.to_array()).max(axis=2)
    assert (difference > 60).mean() < 0.002 < 0.02 < (np.abs(drawn - clear).max(2) > 60).mean()
    assert stripes(clear) > 100
    assert max(stripes(drawn), stripes(model.commit(result.image).result().draw())) < 25


def mixed_result():
    """A tracked car with a mask, and an untracked ship with an oriented box."""
    names = np.array(["car", "ship"], object)
    car = plain_objects(np.array([[10, 20, 30, 40, 0.9, 0]]), names, "a")
    car.tracker_id = np.array([7])
    car.masks = np.array([mask_from_window(np.ones((20, 10), bool), 10, 20, (60, 80))])
    ship = plain_objects(np.array([[45, 20, 55, 40, 0.5, 1]]), names, "b")
    ship.obb = np.array([[50, 30, 20, 10, np.pi / 2]], np.float32)
    return vi.Result("a.mp4", 3, 0.1, 80, 60, join_objects([car, ship]))


def test_supervision_gets_each_field():
    result = mixed_result()
    found = result.to_supervision()
    np.testing.assert_array_equal(found.xyxy, result.objects.xyxy)
    assert not np.shares_memory(found.xyxy, result.objects.xyxy)
    assert (found.class_id.tolist(), found.tracker_id.tolist()) == ([0, 1], [7, -1])
    assert found["class_name"].tolist() == ["car", "ship"]
    assert found.confidence.tolist() == pytest.approx([0.9, 0.5])
    assert found.mask[0, 20:40, 10:20].all() and found.mask.sum() == 200
    corners = [[[10, 20], [30, 20], [30, 40], [10, 40]], [[55, 20], [55, 40], [45, 40], [45, 20]]]
    np.testing.assert_allclose(found["xyxyxyxy"], corners, atol=1e-4)

    result.objects = result.objects[:0]
    for kind in ("Box", "Label", "Mask", "OrientedBox", "Polygon", "Trace"):
        annotator, canvas = getattr(sv, f"{kind}Annotator")(), np.zeros((60, 80, 3), np.uint8)
        assert not annotator.annotate(canvas, result.to_supervision()).any()
        assert annotator.annotate(canvas, found).any() or kind == "Trace"


def test_reprs_are_short():
    result = mixed_result()
    result.attributes["scene"] = {"label": "harbour"}
    assert repr(result) == "<Result a.mp4 frame 3, 80x60: 1 car, 1 ship, scene=harbour>"
    assert repr(result.objects[0]) == "<Objects: 1\n  car #7 0.90 [10, 20, 30, 40]>"
    assert len(repr(result.objects[[0] * 1000]).splitlines()) == 12
