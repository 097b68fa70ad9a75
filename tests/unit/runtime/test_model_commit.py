"""`Model.commit`."""

import queue
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest

import videoinfer as vi
from tests.support import networks
from tests.support.clips import Clip
from videoinfer.models.loaded import LoadedModel


def test_threads_get_their_own_answers(backend, shapes_model):
    jobs = [(Clip(size=size), index) for index in range(12) for size in [(320, 240), (480, 272)]]
    with vi.Model(shapes_model, **backend) as model, ThreadPoolExecutor(6) as pool:
        futures = list(pool.map(lambda job: model.commit(job[0].shown(job[1])), jobs))
    # Closing has finished them all.
    for (clip, index), future in zip(jobs, futures, strict=True):
        assert isinstance(future, Future) and future.done()
        assert (future.result().width, future.result().height) == clip.size
        clip.check_objects(future.result().objects, index)


def test_calls_share_a_batch_and_the_array_can_be_reused(shapes_model, monkeypatch):
    detect, sizes, clip = LoadedModel.run, [], Clip()
    monkeypatch.setattr(LoadedModel, "run", lambda *a: sizes.append(len(a[2])) or detect(*a))
    with vi.Model(shapes_model, device="cpu", batch_size=4, batch_timeout_seconds=10) as model:
        image, futures = clip.shown(0), []
        for index in range(4):
            image[:] = clip.shown(index * 5)
            futures.append(model.commit(image))
        for index, future in enumerate(futures):
            clip.check_objects(future.result().objects, index * 5)
    assert sizes == [4]


def test_a_failed_batch_sets_the_exception_and_the_model_goes_on(shapes_model, monkeypatch):
    with vi.Model(shapes_model, device="cpu") as model:
        with monkeypatch.context() as patch:
            patch.setattr(LoadedModel, "run", lambda *_: 1 / 0)
            for _ in range(20):
                assert isinstance(model.commit(Clip().shown(0)).exception(), ZeroDivisionError)
        assert len(model.commit(Clip().shown(0)).result().objects) == 2
    with pytest.raises(vi.SettingsError, match="closed"):
        model.commit(Clip().shown(0))


@pytest.mark.parametrize(
    "image",
    [
        np.zeros((8, 8, 3), "f4"),
        np.zeros((8, 8), "u1"),
        np.zeros((3, 8, 8), "u1"),
        np.zeros((0, 8, 3), "u1"),
        [np.zeros((8, 8, 3), "u1")],
    ],
)
def test_what_is_not_an_rgb_image_is_refused(shapes_model, image):
    with (
        vi.Model(shapes_model, device="cpu") as model,
        pytest.raises(vi.SettingsError, match="height"),
    ):
        model.commit(image)


def test_objects_can_be_selected(shapes_model):
    with vi.Model(shapes_model, device="cpu") as model:
        objects = model.commit(Clip().shown(0)).result().objects
        nothing = model.commit(np.zeros((9, 9, 3), "u1")).result().objects
    assert objects[objects.labels == "patch"].class_id.tolist() == [1]
    assert objects[0].confidence == pytest.approx([0.9])
    assert nothing.xyxy.shape == (0, 4) and not nothing


def test_boxes_in_the_padding_go_and_the_object_limit_is_announced(each_device, tmp_path, caplog):
    output = np.zeros((5, 84))
    output[:, :3] = np.array([[32, 5, 8, 8, 0.9], [32, 32, 8, 8, 0.8], [9, 32, 8, 8, 0.7]]).T
    path = networks.save(networks.answering([output]), tmp_path / "m.onnx")
    with vi.Model(path, max_objects=2, **each_device) as model:
        objects = model.commit(np.zeros((32, 64, 3), "u1")).result().objects
    assert objects.xyxy.tolist() == [[28, 12, 36, 20]]
    assert "more than 2 objects" in caplog.text


def test_a_callback_may_commit(shapes_model):
    second_passes = queue.SimpleQueue()
    with vi.Model(shapes_model, device="cpu") as model:
        for _ in range(30):
            model.commit(Clip().shown(0)).add_done_callback(
                lambda _: second_passes.put(model.commit(Clip().shown(1)))
            )
        assert all(len(second_passes.get().result().objects) == 2 for _ in range(30))
