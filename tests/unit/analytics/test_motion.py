"""The motion gate, and the cells of brightness that it reads."""

from contextlib import closing
from dataclasses import dataclass

import numpy as np
import pytest

import videoinfer as vi
from tests.support.clips import Clip
from tests.support.running import run_graph
from videoinfer.analytics.motion import MotionGate, MotionOptions, grid_of
from videoinfer.devices.base import CpuDevice
from videoinfer.frames import rgb_picture
from videoinfer.media.decode.video_reader import VideoReader
from videoinfer.models.converter import FrameConverter
from videoinfer.runtime.pool_sizes import PoolSizes


@dataclass(frozen=True)
class Pausing(Clip):
    """The rectangle moves into frames 41 to 50, and rests before and after."""

    frames: int = 100

    def boxes(self, index):
        return super().boxes(min(max(index - 40, 0), 10))


GATE = {"hold_seconds": 0.2, "refresh_seconds": 1}
PASSED = [*range(6), 30, *range(41, 56), 80]


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return Pausing().write(tmp_path_factory.mktemp("motion") / "a.mp4")


@pytest.mark.parametrize("batch", [1, 16])
def test_still_frames_are_skipped_and_counted(each_device, video, shapes_model, batch, monkeypatch):
    monkeypatch.setattr(PoolSizes, "batch_frames", lambda *_: batch)
    results, summary = run_graph(
        lambda stream: stream.motion(**GATE).infer(shapes_model).track(), video, **each_device
    )
    assert [result.frame for result in results] == PASSED
    assert {tuple(result.objects.tracker_id) for result in results} == {(0, 1)}
    report = summary["sources"]["a.mp4"]
    assert [report[key] for key in ("frames", "processed", "skipped", "still")] == [100, 23, 77, 77]
    assert summary["models"]["shapes"]["images"] == 23


def test_beside_every_and_a_branch_without_a_gate(video, shapes_model, colour_model):
    def graph(stream):
        stream.motion(**GATE).infer(shapes_model, every=2)
        stream.infer(colour_model, every=25)

    results, summary = run_graph(graph, video)
    detected = [0, 2, 4, 30, *range(42, 56, 2), 80]
    assert [result.frame for result in results if len(result.objects)] == detected
    assert [result.frame for result in results if result.attributes] == [0, 25, 50, 75]
    assert summary["sources"]["a.mp4"]["still"] == 50 - len(detected)


def test_predictions_take_neither_a_refresh_nor_a_change_from_the_detector(video, shapes_model):
    def graph(stream):
        gated = stream.motion(hold_seconds=0, refresh_seconds=1)
        gated.infer(shapes_model, every=4).track(predict=True)

    results, _ = run_graph(graph, video)
    detected = [result.frame for result in results if not result.objects.predicted.any()]
    assert detected == [0, 28, 44, 48, 52, 80]
    assert [result.frame for result in results] == [*range(4), 28, *range(44, 56), 80]


@pytest.mark.parametrize("orientation", [{}, {"rotation": 90}, {"rotation": 180, "mirrored": True}])
def test_a_region_is_all_that_it_watches(orientation, shapes_model, tmp_path):
    path = Pausing(**orientation).write(tmp_path / "a.mp4")

    def passed(box):
        results, _ = run_graph(lambda s: s.region(box=box).motion(**GATE).infer(shapes_model), path)
        return [result.frame for result in results]

    assert passed([0, 0, 1, 0.5]) == PASSED
    assert passed([0, 0.5, 1, 1]) == [*range(6), 30, 55, 80]


@pytest.mark.parametrize(("misses", "entered"), [(2, 1), (4, 2)])
def test_a_resting_object_may_be_missed(misses, entered, shapes_model, tmp_path):
    def miss(frame):
        if 0 < frame.frame <= 30 * misses:
            frame.objects[0].drop()

    def graph(stream):
        gated = stream.region(box=[0, 0.5, 1, 1]).motion(hold_seconds=0, refresh_seconds=1.2)
        found = gated.infer(vi.model(shapes_model, labels="patch")).rule(miss)
        found.track().zone(name="all", points=[[0, 0], [1, 0], [1, 1], [0, 1]])

    results, summary = run_graph(graph, Pausing(frames=181).write(tmp_path / "a.mp4"))
    assert [result.frame for result in results] == list(range(0, 181, 30))
    assert results[-1].objects.tracker_id.tolist() == [entered - 1]
    assert summary["sources"]["a.mp4"]["zones"]["all"]["entered"] == entered


def test_a_live_source(video, shapes_model, patient):
    graph = vi.Graph(lambda stream: stream.motion(**GATE).infer(shapes_model))
    with vi.Pipeline(graph, device="cpu") as pipeline:
        pipeline.add_source(video, pace="once")
        results = list(pipeline)
    assert [result.frame for result in results] == PASSED
    assert results[6].wall_time - results[5].wall_time > 0.5
    report = pipeline.summary()["sources"]["a.mp4"]
    assert [report[key] for key in ("frames", "skipped", "still", "dropped")] == [100, 77, 77, 0]


def test_slow_change_adds_up_and_small_change_can_be_ignored():
    format = rgb_picture(np.zeros((80, 80, 3), np.uint8)).format

    def passed(cells_at, **options):
        gate = MotionGate(
            MotionOptions(hold_seconds=0, refresh_seconds=99, **options), (0, 0, 1, 1)
        )
        return [n for n in range(20) if gate.passes(format, cells_at(n), n / 25)]

    assert passed(lambda n: np.full((10, 10), n, np.float32)) == [0, 9, 18]
    blinking = lambda n: np.diag([n % 2 * 99.0] * 4 + [0] * 6)  # noqa: E731
    assert len(passed(blinking)) == 20 and passed(blinking, min_share=0.05) == [0]


@pytest.mark.parametrize(
    "clip",
    [Clip(size=(1000, 562)), Clip(pixel_format="yuv420p10le"), Clip(full_range=True), None],
    ids=["wide", "ten-bit", "full-range", "rgb"],
)
def test_cells_are_mean_levels_on_every_device(stream, clip, tmp_path):
    if clip:
        with closing(VideoReader(clip.write(tmp_path / "a.mp4"))) as reader:
            picture = reader.read()[1]
    else:
        picture = rgb_picture(Clip(size=(321, 243)).shown(0))
    device = getattr(stream, "device", CpuDevice())
    cells = FrameConverter(device).cells([device.adopt(picture)] * 2)
    assert cells.shape == (2, *grid_of(picture.format))
    assert (cells == FrameConverter(CpuDevice()).cells([picture])).all()
    # From the grey ground to the rectangle: its green, or its BT.709 luma.
    assert cells[0, 0, 0] - cells.min() == pytest.approx(128 - (78.3 if clip else 40), abs=2)
