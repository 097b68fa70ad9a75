"""Still images come out as Pillow shows them."""

import io

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageOps

from tests.support.clips import Clip
from tests.support.reading import opened, read_all, resume_points
from videoinfer import SourceError

SCENE = Image.fromarray(Clip(size=(161, 121)).shown(0))
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def shown(path, **options):
    """The file's only frame, upright and in RGB."""
    with opened(path, **options) as reader:
        ((seconds, picture),) = iter(reader.read, None)
        assert (seconds, reader.fault()) == (0, None)
    form = picture.format
    planes = [
        cv2.resize(plane.astype("f4"), form.stored_size, interpolation=cv2.INTER_NEAREST)
        for plane in picture.planes
    ]
    rgb = np.dstack([*planes, np.ones(form.stored_size[::-1])]) @ form.to_rgb.T
    y, x = np.mgrid[: form.height, : form.width] + 0.5
    columns, rows, _ = np.tensordot(form.to_stored, [x, y, np.ones_like(x)], 1).astype(int)
    return rgb[rows, columns]


def assert_shows(path, image, **options):
    found, wanted = shown(path, **options), np.asarray(image.convert("RGB"))
    assert found.shape == wanted.shape
    # The rest are at edges, where chroma is blurred. Each shape covers 4% or more.
    assert (np.abs(found - wanted).max(-1) < 6).mean() > 0.975


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "lossless.webp", "tiff"])
def test_exif_orientations(suffix, orientation, tmp_path):
    path, exif, stored = tmp_path / f"a.{suffix}", Image.Exif(), SCENE.copy()
    exif[ExifTags.Base.Orientation] = orientation
    options = {"quality": 100} if suffix != "tiff" else {}
    stored.save(path, exif=exif, icc_profile=PROFILE, lossless="lossless" in suffix, **options)
    stored.info["exif"] = exif.tobytes()
    assert_shows(path, ImageOps.exif_transpose(stored))


@pytest.mark.parametrize(
    "kind",
    """L.png L.jpg L.tiff L.bmp 1.png 1.tiff P.png P.tiff P.bmp LA.png RGBA.png RGBA.webp
    RGBA.tiff CMYK.jpg CMYK.tiff""".split(),
)
def test_kinds_of_pixel(kind, tmp_path):
    mode = kind.partition(".")[0]
    image = SCENE.quantize() if mode == "P" else SCENE.convert(mode)
    if "A" in mode:
        image.putalpha(200)
    image.save(tmp_path / kind, **({} if kind.endswith("tiff") else {"quality": 100}))
    assert_shows(tmp_path / kind, image)


@pytest.mark.parametrize("name", ["rgb.png", "rgb.tiff", "grey.png", "grey.tiff"])
def test_sixteen_bits(name, tmp_path):
    image = SCENE.convert("L") if "grey" in name else SCENE
    samples = np.atleast_3d(np.asarray(image))[..., ::-1].astype(np.uint16) * 257
    cv2.imwrite(tmp_path / name, samples)
    assert_shows(tmp_path / name, image)


@pytest.mark.parametrize(
    "options", [{"subsampling": 0}, {"subsampling": 1}, {"progressive": True}, {"keep_rgb": True}]
)
def test_jpeg_keeps_its_own_matrix_at_any_size(options, tmp_path):
    image = Image.fromarray(Clip(size=(1280, 960)).shown(0))
    image.save(tmp_path / "a.jpg", quality=95, **options)
    assert_shows(tmp_path / "a.jpg", image, untagged="bt709")


@pytest.mark.parametrize("name", ["png.jpg", "jpeg.png", "webp.jpg", "jpeg.mp4", "tiff.bmp"])
def test_an_extension_that_lies(name, tmp_path):
    kind = name.partition(".")[0]
    SCENE.save(tmp_path / name, kind, **({} if kind == "tiff" else {"quality": 100}))
    assert_shows(tmp_path / name, SCENE)


def notices(path):
    with opened(path) as reader:
        list(iter(reader.read, None))
        return reader.notices()


def test_a_photograph_with_more_behind_it_is_one_frame_and_names_the_rest(tmp_path):
    depth_map, exif, thumbnail = SCENE.convert("L").resize((40, 30)), Image.Exif(), io.BytesIO()
    depth_map.save(thumbnail, "jpeg")
    exif[ExifTags.Base.MakerNote] = thumbnail.getvalue() + bytes(50_000)
    path = tmp_path / "a.jpg"
    SCENE.save(path, "mpo", save_all=True, append_images=[depth_map], quality=100, exif=exif)
    assert_shows(path, SCENE)
    assert notices(path) == ["not read: a further picture (40x30)"]
    # The same picture, listed as a large thumbnail of the first.
    data = path.read_bytes()
    entry = data.index(b"MPF\0") + 70
    path.write_bytes(data[:entry] + b"\1\0\1\0" + data[entry + 4 :])
    assert notices(path) == []
    SCENE.save(path, quality=100, exif=exif)
    path.write_bytes(path.read_bytes() + Clip().write(tmp_path / "film.mp4").read_bytes())
    assert_shows(path, SCENE)
    assert notices(path) == ["not read: a film behind the photograph"]


def greys(path):
    with opened(path) as reader:
        found = [picture for _, picture in iter(reader.read, None)]
        return [(p.format.width, int(p.planes[0][0, 0, 0])) for p in found], reader.fault()


def save_pages(path, *pages, **options):
    first, *rest = (Image.new("L", (width, 48), grey) for width, grey in pages)
    first.save(path, save_all=True, append_images=rest, **options)
    return path


@pytest.mark.parametrize("suffix", ["tiff", "png", "gif", "mpo", "jpg"])
def test_each_page_or_frame_of_an_image_is_a_frame(suffix, tmp_path):
    pages = [(64, 40), (64, 120), (64, 200)]
    options = {"format": "mpo"} if suffix == "jpg" else {}
    path = save_pages(tmp_path / f"a.{suffix}", *pages, **options)
    assert greys(path) == (pages, None)
    frames, _ = read_all(path)
    for index, start in enumerate(resume_points(path)):
        assert read_all(path, start=start) == (frames[index:], None)


def test_pages_may_differ_in_size_and_a_cut_among_them_shows(tmp_path):
    pages = [(64, 40), (32, 120), (96, 200)]
    path = save_pages(tmp_path / "a.tiff", *pages)
    assert greys(path) == (pages, None)
    path.write_bytes(path.read_bytes()[:-1000])
    found, fault = greys(path)
    assert found == pages[:2] and "page 3" in fault


def test_an_animated_webp_is_refused_as_such(tmp_path):
    with pytest.raises(SourceError, match="animated WebP"):
        opened(save_pages(tmp_path / "a.webp", (64, 40), (64, 200)))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff", "bmp"])
def test_an_image_cut_short_is_never_whole(suffix, tmp_path):
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)).save(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    try:
        with opened(path) as reader:
            list(iter(reader.read, None))
            fault = reader.fault()
    except SourceError as error:
        fault = str(error)
    assert fault
