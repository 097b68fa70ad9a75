"""Awkward clips from end to end: generated ones, and real ones that belong to others."""

import json

from tests.conftest import TEST_DATA, need
from tests.support import awkward
from tests.support.awkward_cases import CASES, REPORTED
from tests.support.reading import clip
from tests.unit.media.test_reading import run_folder

# Every NVDEC that has the codec at all takes these.
ON_NVDEC = """
    coded_1088.mp4 width_854.mp4 rotate_90.mp4 edit_list.mp4 resolution_change.ts
    mid_gop_h264.ts mid_gop_hevc.mkv open_gop.ts open_gop.mpg pyramid.avi depth_change.ts
    aspect_change_libx264.ts turn_change.ts
""".split()


def test_generated_clips(each_device, tmp_path, shapes_model, subtests):
    # The emulated GPU is slow, and decodes as the CPU does.
    emulated = each_device == {"device": "cuda", "engine": "onnxruntime"}
    cases = {case.name: case for case in REPORTED} if emulated else CASES
    for name in cases:
        (tmp_path / name).symlink_to(clip(name))
    results, summary = run_folder(tmp_path, shapes_model, **each_device)
    for name, case in cases.items():
        with subtests.test(name):
            awkward.check(case, summary["sources"].get(name), results.get(name, []))


def test_nvdec_keeps_the_clips_that_it_can_decode(cuda, tmp_path, shapes_model, subtests):
    for name in ON_NVDEC:
        (tmp_path / name).symlink_to(clip(name))
    _, summary = run_folder(tmp_path, shapes_model, **cuda)
    for name in ON_NVDEC:
        with subtests.test(name):
            source = summary["sources"][name]
            assert source["decoder"] == "nvdec", source["software_reason"]


def test_public_clips(each_device, shapes_model, subtests):
    folder = TEST_DATA / "clips" / "public"
    need(folder.exists(), f"no third-party test data in {TEST_DATA}")
    results, summary = run_folder(folder, shapes_model, **each_device)
    for name, entry in json.loads((folder / "expected.json").read_bytes())["files"].items():
        with subtests.test(name):
            assert summary["sources"][name]["status"] == entry["outcome"]
            frames = [(result.frame, result.width, result.height) for result in results[name]]
            size = entry["width"], entry["height"]
            assert frames == [(index, *size) for index in range(entry["frame_count"])]
