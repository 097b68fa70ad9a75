"""Sources that share models go to one worker, as far as the loads stay even."""

import pytest

from videoinfer.jobs.cluster.model_placement import place_sources


def sizes(placed):
    return sorted(map(len, placed))


@pytest.mark.parametrize(("count", "workers"), [(2, 2), (4, 3), (10, 4), (96, 3), (240, 6), (1, 3)])
def test_one_model_is_spread_evenly(count, workers):
    sources = {f"{index}": ("a.onnx",) for index in range(count)}
    placed = place_sources(sources, [()] * workers)
    assert sorted(name for own in placed for name in own) == sorted(sources)
    assert sizes(placed)[-1] - sizes(placed)[0] <= 1


def test_no_model_is_loaded_twice_without_need():
    sources = {f"{index}": (f"{index % 12}.onnx",) for index in range(96)}
    placed = place_sources(sources, [()] * 3)
    assert sizes(placed) == [32] * 3
    assert [len({sources[name] for name in own}) for own in placed] == [4] * 3


def test_files_of_about_one_size_stay_together(tmp_path):
    sources = {}
    for index in range(30):
        (file := tmp_path / f"{index}.onnx").write_bytes(b"0" * (10_000 * 2 ** (index % 3) + index))
        sources[f"{index}"] = (str(file),)
    kinds = [{int(name) % 3 for name in own} for own in place_sources(sources, [()] * 3)]
    assert sorted(map(sorted, kinds)) == [[0], [1], [2]]


def test_a_cascade_weighs_more():
    sources = {f"c{index}": ("a.onnx", "b.onnx") for index in range(20)}
    sources |= {f"p{index}": ("c.onnx",) for index in range(30)}
    assert sizes(place_sources(sources, [()] * 2)) == [20, 30]


def test_one_that_comes_later_joins_its_model_unless_that_worker_has_far_more():
    def worker_for(file, first, second):
        placed = place_sources({"new": (file,)}, [[("a",)] * first, [("b",)] * second])
        return placed.index(["new"])

    assert worker_for("a", 20, 20) == worker_for("a", 21, 20) == 0
    assert worker_for("a", 30, 20) == worker_for("b", 20, 20) == worker_for("c", 21, 20) == 1
