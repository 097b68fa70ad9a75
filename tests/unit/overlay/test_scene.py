"""What a scene holds from frame to frame, and what it saves."""

import numpy as np
import pytest

from tests.support.scenes import (
    LINE,
    ZONE,
    busy_result,
    extent,
    grey,
    luma,
    marked,
    noise,
    objects,
    only,
    painted,
    result,
    scene_of,
)
from videoinfer.errors import SettingsError
from videoinfer.overlay import DrawOptions
from videoinfer.overlay.scene import Scene
from videoinfer.util.options import parse_options
from videoinfer.util.saved_state import restore_state, save_state

LEFT, RIGHT = [10, 10, 50, 50], [100, 60, 150, 100]


def boxes_drawn(scene):
    drawn = marked(painted(scene))
    return [box for box in (LEFT, RIGHT) if drawn[box[1], box[0] + 10]]


def test_objects_are_held_until_their_model_runs_again():
    scene = only(result(objects(LEFT)), boxes=True)
    scene.update(result(objects(RIGHT, model="other")), {"other"}, ())
    assert boxes_drawn(scene) == [LEFT, RIGHT]
    scene.update(result(), {"other"}, ())
    assert boxes_drawn(scene) == [LEFT]


@pytest.mark.parametrize(
    ("track", "drawn"), [(0, [RIGHT]), (1, [LEFT, RIGHT]), (-1, [LEFT, RIGHT])]
)
def test_predictions_replace_only_their_own_tracks(track, drawn):
    scene = only(result(objects(LEFT, tracker_id=[track])), boxes=True)
    scene.update(result(objects(RIGHT, tracker_id=[0])), (), ())
    assert boxes_drawn(scene) == drawn


def test_semantic_masks_and_attributes_are_held_until_replaced():
    first = busy_result(0)
    first.objects = objects([])
    scene = scene_of(first)
    before = painted(scene)
    scene.update(result(frame=1), {"detector"}, ())
    np.testing.assert_array_equal(painted(scene), before)
    scene.update(result(segmentation={"s": {"shares": {}, "masks": {}}}), (), ())
    assert extent(marked(painted(scene)))[3] < 24
    scene.update(result(), {"weather"}, ())
    assert not marked(painted(scene)).any()


def test_what_a_removed_model_found_does_not_stay_for_ever():
    scene = only(result(objects(LEFT)), boxes=True)
    scene.update(result(objects(RIGHT, model="slow"), 1), {"slow"}, ())
    scene.update(result(frame=1000), (), ())
    scene.update(result(frame=1001, revision=1), (), ())
    assert boxes_drawn(scene) == [LEFT, RIGHT]
    scene.update(result(objects(RIGHT, model="slow"), 1010, revision=1), {"slow"}, ())
    scene.update(result(frame=1100, revision=1), (), ())
    assert boxes_drawn(scene) == [RIGHT]


def test_a_label_shows_a_known_speed_also_once_restored():
    def drawn(**fields):
        scene = only(labels=True)
        saved = save_state(only(result(objects([5, 60, 50, 100], "car", **fields))).to_data())
        scene.restore(restore_state(saved))
        return painted(scene)

    caption = {"a": np.array([{"label": "48 km/h"}])}
    np.testing.assert_array_equal(drawn(speed_kmh=np.float32([48.3])), drawn(attributes=caption))
    np.testing.assert_array_equal(drawn(speed_kmh=np.float32([np.nan])), drawn())
    assert (drawn(attributes=caption) != drawn()).any()


def test_held_objects_follow_a_change_of_size():
    scene = only(result(objects(LEFT)), boxes=True)
    assert extent(marked(painted(scene, grey((400, 240))))) == (20, 20, 100, 100)
    scene.update(result(size=(400, 240)), (), ())
    assert extent(marked(painted(scene, grey((400, 240))))) == (20, 20, 100, 100)


def test_a_scene_that_has_not_been_told_where_to_pixelate_hides_all():
    assert len(np.unique(luma(painted(only(result(), pixelate=("face",)), noise())))) <= 8 * 8


def test_options_may_change_between_frames():
    scene = only(result(objects(LEFT)))
    assert boxes_drawn(scene) == []
    scene.options = DrawOptions(labels=False)
    assert boxes_drawn(scene) == [LEFT]


def test_a_result_may_be_changed_afterwards():
    found = result(objects(LEFT))
    scene = only(found, boxes=True)
    found.objects.xyxy[:] = RIGHT
    assert boxes_drawn(scene) == [LEFT]


def test_a_restored_scene_goes_on_like_an_unbroken_one():
    script = [(busy_result(frame), {"detector"}) for frame in range(4)]
    script += [
        (result(objects(RIGHT, model="other"), 4), {"other"}),
        (result(frame=5, error="broken"), {"other"}),
        (result(frame=6), ()),
        (result(frame=7, revision=1), {"other"}),
        (result(frame=30, revision=1), ()),
        (result(frame=60, revision=1), ()),
        (busy_result(61, (100, 60)), {"detector"}),
    ]
    options = DrawOptions()
    unbroken, resumed = Scene(options), Scene(options)
    for found, ran in script:
        for scene in (unbroken, resumed):
            scene.update(found, ran, [ZONE, LINE])
        saved, resumed = save_state(resumed.to_data()), Scene(options)
        resumed.restore(restore_state(saved))
        np.testing.assert_array_equal(painted(resumed, noise()), painted(unbroken, noise()))


def test_memory_does_not_grow_with_the_video():
    scene, sizes = Scene(DrawOptions(trail_seconds=10)), []
    for frame in range(1000, 1600):
        found = busy_result(0) if frame % 50 == 0 else result(objects([LEFT, RIGHT]))
        found.time, found.attributes = frame / 10, {f"tag {frame}": {"label": "x"}}
        found.objects.tracker_id = np.arange(len(found.objects)) + frame
        scene.update(found, {"detector"}, [ZONE])
        if frame % 200 == 0:
            painted(scene)
            sizes.append((len(save_state(scene.to_data())), len(scene.cache)))
    assert sizes[2] == pytest.approx(sizes[1], rel=0.02)
    assert len(scene.trails.times) <= 3 * 33


@pytest.mark.parametrize("seconds", [-1, 61, float("nan")])
def test_trails_are_bounded(seconds):
    with pytest.raises(SettingsError, match="video: trail_seconds cannot be"):
        parse_options(DrawOptions, {"trail_seconds": seconds}, "video")
