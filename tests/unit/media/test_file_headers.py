"""Creation times of images that Pillow balks at."""

from datetime import datetime

import pytest
from PIL import Image

from videoinfer.errors import SourceError
from videoinfer.media.decode.file_headers import creation_time


def test_a_photograph_of_200_megapixels_gives_its_time(tmp_path):
    exif, path = Image.Exif(), tmp_path / "a.jpg"
    exif.get_ifd(0x8769)[0x9003] = "2024:05:06 07:08:09"
    Image.new("RGB", (16, 16)).save(path, exif=exif)
    content = bytearray(path.read_bytes())
    size_at = content.index(b"\xff\xc0") + 5
    content[size_at : size_at + 4] = (12240).to_bytes(2) + (16320).to_bytes(2)
    path.write_bytes(content)
    assert creation_time(path).moment == datetime(2024, 5, 6, 7, 8, 9)


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
@pytest.mark.parametrize("exif", [b"not a TIFF header", b"II*\0\1"], ids=["wrong", "short"])
def test_damaged_exif_is_no_creation_time(name, exif, tmp_path):
    Image.new("RGB", (16, 16)).save(tmp_path / name, exif=b"Exif\0\0" + exif, dpi=(72, 72))
    with pytest.raises(SourceError, match=f"{name} has no creation time"):
        creation_time(tmp_path / name)


def test_a_file_that_is_no_image_is_left_to_its_reader(tmp_path):
    (tmp_path / "a.jpg").write_bytes(b"\xff\xd8\xff")
    assert creation_time(tmp_path / "a.jpg") is None
