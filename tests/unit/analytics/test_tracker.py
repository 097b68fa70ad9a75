"""The tracker, on scripted tracks and on MOTChallenge sequences."""

import pickle
from copy import deepcopy
from itertools import pairwise

import numba
import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

from tests.conftest import TEST_DATA, need
from tests.support import mot
from videoinfer.analytics.tracker import StreamTracker, Tracker, TrackOptions
from videoinfer.analytics.tracker.association import assign
from videoinfer.errors import SettingsError
from videoinfer.util.compiling import entry, read_only
from videoinfer.util.options import as_shown
from videoinfer.util.saved_state import restore_state, save_state

RED, BLUE, NONE = [1, 0, 0], [0, 1, 0], [0, 0, 0]


def box(x, y=0):
    return [x, y, x + 40, y + 80]


def see(tracker, *xs, score=0.9, **more):
    return tracker.update([box(x) for x in xs], [score] * len(xs), **more).tolist()


def feed(tracker, seconds, frames):
    """A frame is a list of (x, y, score, class, *embedding), or None if the detector skipped it."""
    rows = [row for frame in frames for row in frame or []]
    table = np.array(rows or np.empty((0, 4)), np.float32)
    return tracker.update(
        np.array(seconds, np.float64),
        np.array([frame is not None for frame in frames], bool),
        np.cumsum([0, *(len(frame or []) for frame in frames)]),
        np.array([box(x, y) for x, y in table[:, :2]], np.float32).reshape(-1, 4),
        table[:, 2],
        table[:, 3].astype(np.int32),
        table[:, 4:] if table.shape[1] > 4 else None,
    )[:2]


@pytest.mark.parametrize(("sequences", "mota", "idf1"), [(mot.TUD, 67.6, 75), (mot.PETS, 55, 48)])
def test_defaults_reach_the_floor_on_motchallenge(sequences, mota, idf1):
    need((TEST_DATA / "tracking").is_dir(), f"no MOTChallenge detections in {TEST_DATA}")
    scores = mot.score(TEST_DATA / "tracking", sequences)
    assert scores["MOTA"] >= mota
    assert scores["IDF1"] >= idf1


def test_assignment_gains_as_much_as_scipys():
    types = read_only(np.int64, 1), read_only(np.int64, 1), read_only(np.float64, 1), numba.int64
    solve, random = entry(assign, types, nogil=False), np.random.default_rng(0)
    for trial in range(1000):
        shape = random.integers(0, 25, 2)
        gains = random.integers(1, 4, shape) / 4 if trial % 2 else random.uniform(0.01, 1, shape)
        gains *= random.random(shape) < random.random()
        rows, columns = np.nonzero(gains)
        starts = np.searchsorted(rows, np.arange(shape[0] + 1))
        chosen = solve(starts, columns.copy(), gains[rows, columns], shape[1])
        won = gains[chosen >= 0, chosen[chosen >= 0]]
        assert len(set(chosen[chosen >= 0])) == len(won) and won.all()
        assert won.sum() == pytest.approx(gains[linear_sum_assignment(-gains)].sum())


def test_ids_come_at_once_on_the_first_frame_and_later_on_confirmation():
    tracker = Tracker()
    assert see(tracker, 0, score=0.4) == [0]
    assert see(tracker, 500, 0, 900, score=0.4) == [-1, 0, -1]
    assert see(tracker, 0, 500, score=0.4) == [0, 1]
    assert see(tracker, 900) == [-1]


@pytest.mark.parametrize("frames", [1, 3])
def test_confirm_frames(frames):
    tracker = Tracker(confirm_frames=frames)
    see(tracker)
    assert [see(tracker, 0)[0] for _ in range(frames)] == [-1] * (frames - 1) + [0]


def test_a_low_score_continues_a_track_but_starts_and_revives_none():
    tracker = Tracker()
    see(tracker, 0)
    for frame in range(1, 60):
        assert see(tracker, 2 * frame, 500, score=0.15) == [0, -1]
    see(tracker)
    assert see(tracker, 122, score=0.15) == [-1]
    assert see(tracker, 124) == [0]


def test_a_confident_box_comes_before_a_closer_doubtful_one():
    tracker = Tracker()
    see(tracker, 0)
    assert tracker.update([box(0), box(8)], [0.2, 0.9]).tolist() == [-1, 0]


@pytest.mark.parametrize(("hidden", "expected"), [(20, 0), (30, 1)])
def test_a_hidden_object_keeps_its_id_for_lost_seconds(hidden, expected):
    tracker = Tracker(fps=25, confirm_frames=1, lost_seconds=1)
    for frame in range(20):
        see(tracker, 5 * frame)
    for _ in range(hidden):
        see(tracker)
    assert see(tracker, 5 * (20 + hidden)) == [expected]


def test_a_fast_object_that_brakes_and_turns_back_keeps_its_id():
    tracker = Tracker()
    assert {see(tracker, 30 * frame - 0.2 * frame**2)[0] for frame in range(150)} == {0}


def test_a_class_may_flicker_even_after_a_double_detection():
    tracker = Tracker()
    for frame in range(10):
        assert see(tracker, 3 * frame, class_id=[2 + frame % 2]) == [0]
    for _ in range(3):
        see(tracker, 30, 30, class_id=[2, 3])
    assert len({see(tracker, 30, class_id=[2 + frame % 2])[0] for frame in range(10)}) == 1


def test_an_object_that_is_boxed_as_two_classes_has_one_track():
    tracker = Tracker()
    for frame in range(20):
        scores = [0.5, 0.6] if frame % 3 else [0.6, 0.5]
        ids = tracker.update([box(3 * frame), box(3 * frame + 1)], scores, [2, 7]).tolist()
        assert ids == ([-1, 0] if frame % 3 else [0, -1])


@pytest.mark.parametrize("mount", [(-30, 50, 70, 120), (0, 20, 40, 110)], ids=["side", "front"])
def test_a_rider_and_a_bicycle_stay_two_while_each_is_missed_at_times(mount):
    tracker, pair = Tracker(), np.array([(0, 0, 40, 95), mount])
    for frame in range(40):
        seen = [[0, 1], [0, 1], [0], [1]][frame % 4]
        boxes = pair[seen] + [4 * frame, 0, 4 * frame, 0]
        assert tracker.update(boxes, [0.8] * len(seen), seen).tolist() == seen


@pytest.mark.parametrize(
    ("step", "hidden", "is_kept"),
    [(0, 1.3, True), (0, 9, True), (0, 11, False), (8, 2, True), (8, 6, False)],
)
def test_the_slower_an_object_the_longer_it_may_be_hidden(step, hidden, is_kept):
    tracker, missed = Tracker(fps=10, confirm_frames=1), round(10 * hidden)
    for frame in range(50):
        see(tracker, step * frame)
    for _ in range(missed):
        see(tracker)
    assert (see(tracker, step * (50 + missed)) == [0]) == is_kept


def test_a_lost_track_does_not_leap_to_a_newcomer():
    tracker = Tracker(fps=10)
    for frame in range(70):
        see(tracker, *[0][: frame < 50])
    assert [see(tracker, 250)[0] for _ in range(3)] == [-1, 1, 1]


@pytest.mark.parametrize("shift", [6, 20, 50, 90])
@pytest.mark.parametrize("places", [[0], [0, 300], [0, 70, 200, 290, 450, 520]], ids=len)
@pytest.mark.parametrize("moves", [[1] * 6, [1], [1, -1] * 3], ids=["pan", "jolt", "shake"])
def test_ids_survive_the_cameras_moves(shift, places, moves):
    if len(places) == 1 and -1 in moves:
        shift /= 2  # A lone object has none to confirm so long a shift.
    tracker, random = Tracker(), np.random.default_rng(0)
    speeds = random.uniform(-2, 2, len(places))
    for frame, camera in enumerate(np.cumsum([0] * 5 + moves + [0] * 5) * shift):
        xs = 900 + np.add(places, speeds * frame) - camera + random.normal(0, 1, len(places))
        assert see(tracker, *xs) == list(range(len(places)))


def test_a_hidden_object_follows_the_camera():
    tracker = Tracker()
    for frame, camera in enumerate(np.cumsum([0] * 10 + [50] * 6 + [0] * 5)):
        ids = see(tracker, *np.subtract([500, 700, 980][: 2 if 7 < frame < 19 else 3], camera))
    assert ids == [0, 1, 2]


@pytest.mark.parametrize("step", [5, 10, 15, 20, 40, 100, 200])
def test_fast_objects_keep_their_ids_through_a_bounce(step):
    tracker = Tracker()
    see(tracker, 5000)
    ids = [see(tracker, 5000, step * (10 - abs(frame - 10)))[1] for frame in range(21)]
    assert set(ids[2:]) == {1}


def test_classes_keep_neighbours_apart():
    tracker = Tracker()
    see(tracker, 0, 6, class_id=[0, 1])
    assert see(tracker, 0, 6, class_id=[1, 0]) == [1, 0]
    assert see(tracker, 25, class_id=[5]) == [-1]


@pytest.mark.parametrize(("embeddings", "expected"), [([RED, BLUE], [0, 1]), ([NONE] * 2, [1, 0])])
def test_embeddings_tell_meeting_and_turning_back_from_crossing(embeddings, expected):
    tracker = Tracker()
    for gap in [*range(60, 0, -3), *range(0, 60, 3)]:
        ids = see(tracker, -gap, gap, embeddings=embeddings)
    assert ids == expected


@pytest.mark.parametrize(
    ("x", "embedding", "expected"), [(170, RED, 0), (170, NONE, -1), (0, BLUE, -1), (0, NONE, 0)]
)
def test_embeddings_find_a_lost_object_and_refuse_a_stranger(x, embedding, expected):
    tracker = Tracker()
    see(tracker, 0, embeddings=[np.multiply(RED, 7)])
    for _ in range(10):
        see(tracker)
    assert see(tracker, x, embeddings=[embedding]) == [expected]


def test_embeddings_of_a_new_size_keep_the_tracks():
    tracker = StreamTracker(TrackOptions())
    for frame, embedding in enumerate([[], RED, [], [0, 1], BLUE]):
        assert feed(tracker, [frame / 25], [[(0, 0, 0.9, 0, *embedding)]])[0].tolist() == [0]


@pytest.mark.parametrize("every", [5, 25, 100])
def test_skipped_frames_are_not_misses(every):
    tracker = StreamTracker(TrackOptions(lost_seconds=0.1), first_id=7)
    frames = [None if frame % every else [(frame, 0, 0.9, 0)] for frame in range(500)]
    ids, predictions = feed(tracker, np.arange(500) / 25, frames)
    assert set(ids) == {7} and tracker.to_data()["next_id"] == 8
    assert predictions.xyxy.shape == (0, 4)


def test_predictions_follow_uneven_frame_times():
    seconds = np.random.default_rng(0).uniform(0.01, 0.07, 60).cumsum()
    frames = [None if at % 3 else [(100 * time, 0, 0.8, 4)] for at, time in enumerate(seconds)]
    _, predicted = feed(StreamTracker(TrackOptions(predict=True)), seconds, frames)
    assert predicted.frame.tolist() == [frame for frame in range(60) if frame % 3]
    expected = [box(100 * time) for time in seconds[predicted.frame]]
    np.testing.assert_allclose(predicted.xyxy[4:], expected[4:], atol=0.5)
    assert (predicted.score[0], predicted.class_id[0], predicted.track_id[0]) == (
        np.float32(0.8),
        4,
        0,
    )
    assert [array.dtype.str[1:] for array in predicted] == ["i8", "f4", "f4", "i4", "i8"]


def test_lost_and_unconfirmed_tracks_are_not_predicted():
    tracker = StreamTracker(TrackOptions(predict=True))
    a, b, c = [(x, 0, 0.9, 0) for x in (0, 300, 600)]
    _, predicted = feed(tracker, np.arange(5) / 25, [None, [a, b], None, [b, c], None])
    assert (predicted.frame.tolist(), predicted.track_id.tolist()) == ([2, 2, 4], [0, 1, 1])
    assert tracker.live_ids().tolist() == [0, 1]
    feed(tracker, [2.0], [[b]])
    assert tracker.live_ids().tolist() == [1]


def crowd(frames):
    """Objects that come, go, cross, flicker, and sometimes have an embedding."""
    random = np.random.default_rng(1)
    places, speeds = random.uniform(0, 400, (40, 2)), random.normal(0, 2, (40, 2))
    born, embeddings = random.integers(-50, frames, 40), np.eye(8)[random.integers(0, 8, 40)]
    for frame in range(frames):
        there = (born <= frame) & (frame < born + 80) & (random.random(40) < 0.8)
        table = np.column_stack(
            [
                places + speeds * (frame - born)[:, None] + random.normal(0, 2, (40, 2)),
                random.uniform(0.1, 1, 40),
                random.random(40) < 0.1,
                embeddings * (random.random((40, 1)) < 0.5),
            ]
        )
        yield table[there].tolist() if random.random() < 0.7 else None


@pytest.mark.parametrize("size", [1, 7, 16])
def test_results_do_not_depend_on_calls_or_on_checkpoints_between_them(size):
    def run(cuts):
        tracker, parts = StreamTracker(TrackOptions(predict=True)), []
        for start, end in pairwise(cuts):
            ids, predicted = feed(tracker, np.arange(start, end) / 25, frames[start:end])
            parts.append([ids, predicted.frame + start, *predicted[1:]])
            saved, tracker = (
                save_state(tracker.to_data()),
                StreamTracker(TrackOptions(predict=True)),
            )
            tracker.restore(restore_state(saved))
        return [*map(np.concatenate, zip(*parts, strict=True)), tracker.live_ids()]

    frames = list(crowd(200))
    whole = run([0, 200])
    assert whole[0].max() > 20 and len(whole[1]) > 100
    np.testing.assert_equal(run([0, *range(0, 200, size), 200]), whole)


@pytest.mark.parametrize("copy", [deepcopy, lambda tracker: pickle.loads(pickle.dumps(tracker))])
def test_a_copy_has_tracks_of_its_own(copy):
    tracker = Tracker()
    assert see(tracker, 0, 200) == [0, 1]
    other = copy(tracker)
    for step in range(1, 30):
        assert see(other, 5 * step) == [0]
    assert see(tracker, 0, 200) == [0, 1]


def test_ids_are_never_reused_and_state_does_not_grow():
    tracker, sizes = StreamTracker(TrackOptions()), []
    for start in range(0, 5000, 500):
        frames = np.arange(start, start + 500)
        ids, _ = feed(tracker, frames / 25, [[(frame // 5 * 200, 0, 0.9, 0)] for frame in frames])
        assert (ids == frames // 5)[frames % 5 > 0].all()
        sizes.append(len(pickle.dumps(tracker)))
    assert sizes[-1] == sizes[0]


@pytest.mark.parametrize(
    "xyxy",
    [
        [],
        [[5, 5, 5, 5], [9, 9, 9, 20], [50, 50, 40, 40]],
        [[-3e38, -3e38, 3e38, 3e38]],
        [box(0)] * 1000,
        [box(index % 40 * 20, index // 40 * 40) for index in range(1000)],
    ],
    ids=["none", "without area", "vast", "identical", "crowded"],
)
def test_degenerate_boxes_keep_their_ids(xyxy):
    tracker = Tracker()
    for _ in range(3):
        assert tracker.update(xyxy, np.ones(len(xyxy))).tolist() == list(range(len(xyxy)))


def test_a_models_nan_harms_no_track():
    tracker = StreamTracker(TrackOptions())
    frame = [(np.nan, 0, 0.9, 0, 1), (0, 0, 0.9, 0, np.nan), (np.inf, 0, 0.9, 0, 1)]
    assert feed(tracker, [0, 0.04], [frame] * 2)[0].tolist() == [-1, 0, -1] * 2


@pytest.mark.parametrize("offsets", [[0, 2], [-1, 1], [1, 0], [0]])
def test_offsets_outside_the_boxes_are_refused(offsets):
    frame, boxes = (np.zeros(1), np.ones(1, bool)), (np.ones((1, 4)), np.ones(1), np.ones(1))
    with pytest.raises(ValueError):
        StreamTracker(TrackOptions()).update(*frame, np.array(offsets), *boxes, None)


def test_any_dtype_and_layout_is_taken():
    tracker, xyxy = Tracker(np.float32(25)), np.array([box(0), box(100)])
    for boxes in [xyxy.astype(np.uint8), np.asfortranarray(xyxy, np.float16), xyxy.tolist()]:
        ids = tracker.update(boxes, np.broadcast_to(np.float32(1), 2), [1.0, 2.0])
        assert ids.tolist() == [0, 1] and ids.dtype == np.int64
    assert tracker.update([], [], [], []).shape == (0,)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"xyxy": box(0)}, r"xyxy must have shape \(N, 4\), not \(4,\)"),
        ({"xyxy": [box(0), [1]]}, "xyxy must .* hold numbers"),
        ({"xyxy": [box(np.nan)]}, "xyxy must hold finite numbers, not nan"),
        ({"xyxy": [box(1e300)]}, "xyxy must hold finite numbers"),
        ({"scores": [1, 1]}, r"scores must have shape \(1,\), not \(2,\)"),
        ({"class_id": ["car"]}, "class_id must .* hold numbers"),
        ({"class_id": [1.5]}, "class_id must hold whole numbers"),
        ({"embeddings": [[1, 0]]}, r"embeddings must have shape \(1, 3\), not \(1, 2\)"),
        ({"embeddings": [[1, 0, np.inf]]}, "embeddings must hold finite numbers, not inf"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(given, message):
    tracker = Tracker()
    see(tracker, 0, embeddings=[RED])
    before = pickle.dumps(tracker)
    with pytest.raises(SettingsError, match=message):
        tracker.update(**{"xyxy": [box(0)], "scores": [0.9], **given})
    assert pickle.dumps(tracker) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fps": 0}, "fps cannot be 0"),
        ({"fps": "25"}, "fps cannot be '25'"),
        ({"lost_second": 1}, "did you mean 'lost_seconds'"),
        ({"lost_seconds": float("nan")}, "lost_seconds cannot be nan"),
        ({"min_iou": 0}, "min_iou cannot be 0"),
        ({"predict": True}, "only in a graph"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(SettingsError, match=message):
        Tracker(**options)


def test_a_lost_seconds_of_one_is_left_out_of_fingerprints():
    shown = [as_shown(TrackOptions(lost_seconds=seconds)) for seconds in (None, 1.0, 5.0)]
    assert shown == [{}, {}, {"lost_seconds": 5}]
