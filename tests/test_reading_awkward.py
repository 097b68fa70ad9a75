"""Awkward clips from end to end: generated ones, and real ones that belong to others."""

import json

import pytest

from .conftest import TEST_DATA
from .support import awkward
from .support.awkward_cases import CASES
from .support.reading import clip
from .test_reading import run_folder

# Every NVDEC that has the codec at all takes these.
ON_NVDEC = """
    coded_1088.mp4 width_854.mp4 rotate_90.mp4 odd_size.webm edit_list.mp4 resolution_change.ts
    mid_gop_h264.ts mid_gop_hevc.mkv open_gop.ts open_gop.mpg pyramid.avi depth_change.ts
    aspect_change_libx264.ts turn_change.ts odd_change.ivf
""".split()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("awkward")
    for name in CASES:
        (folder / name).symlink_to(clip(name))
    return folder


def test_generated_clips(each_device, folder, shapes_model, subtests):
    results, summary = run_folder(folder, shapes_model, **each_device)
    for name, case in CASES.items():
        with subtests.test(name):
            awkward.check(case, summary["sources"].get(name), results.get(name, []))


def test_nvdec_keeps_the_clips_that_it_can_decode(cuda, folder, shapes_model, subtests):
    _, summary = run_folder(folder, shapes_model, **cuda)
    for name in ON_NVDEC:
        with subtests.test(name):
            source = summary["sources"][name]
            assert source["decoder"] == "nvdec", source["software_reason"]


def test_public_clips(each_device, shapes_model, subtests):
    folder = TEST_DATA / "clips" / "public"
    if not folder.exists():
        pytest.skip(f"no third-party test data in {TEST_DATA}")
    results, summary = run_folder(folder, shapes_model, **each_device)
    for name, entry in json.loads((folder / "expected.json").read_bytes())["files"].items():
        with subtests.test(name):
            assert summary["sources"][name]["status"] == entry["outcome"]
            frames = [(result.frame, result.width, result.height) for result in results[name]]
            size = entry["width"], entry["height"]
            assert frames == [(index, *size) for index in range(entry["frame_count"])]
