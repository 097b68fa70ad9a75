"""Statistics merge themselves, and keep the form of summary.json."""

import msgspec

from videoinfer.runtime.live_source import LatencyHistogram, latency_figures
from videoinfer.stats import ModelStats, PublisherStats, RunSummary, SourceStats


def test_every_counter_of_a_source_adds_up_without_being_listed():
    counters = [f.name for f in msgspec.structs.fields(SourceStats) if f.type is int]
    earlier = SourceStats(**dict.fromkeys(counters, 2), message="gone", lines={"a": {"in": 5}})
    merged = earlier.merge(SourceStats(**dict.fromkeys(counters, 3), lines={"a": {"in": 6}}))
    assert {name for name in counters if getattr(merged, name) != 5} == {"resumed_from", "decoders"}
    assert merged.message is None and merged.lines == {"a": {"in": 6}}


def test_files_and_cameras_have_their_own_fields():
    file, camera = SourceStats().to_dict(), SourceStats(state="running").to_dict()
    assert file.keys() - camera.keys() == {"resumed_from", "decoders", "sequential_reason"}
    assert camera.keys() - file.keys() == set(SourceStats.LIVE_FIELDS)
    assert not file.keys() & {"lines", "zones", "videos", "sinks", "further_tracks"}


def test_the_summaries_of_workers_become_one():
    def part(gpu, limit, processed, error):
        model = ModelStats(name="m", device=gpu, batch_size=8, images=processed, input_sizes=[gpu])
        return RunSummary(
            device={"name": gpu, "description": "GPU"},
            models={"m": model},
            processed=processed,
            limited_by=limit,
            stage_seconds={"decode": 1.5},
            latency_seconds={"p99": processed / 100},
            copies={"results_to_host": {"bytes": 10}},
            publishers={"mqtt://a": PublisherStats(sent=processed, last_error=error)},
            sources={},
        )

    whole = RunSummary.of_workers([part("b", "decode", 7, "lost"), part("a", "output", 3, None)])
    assert whole.device == {"name": "a, b", "description": "GPU"} and whole.format == 1
    assert whole.models == {
        "m": ModelStats(name="m", device="a, b", batch_size=8, images=10, input_sizes=["b", "a"])
    }
    assert whole.publishers == {"mqtt://a": PublisherStats(sent=10, last_error="lost")}
    assert (whole.limited_by, whole.latency_seconds) == ("decode", {"p99": 0.07})
    lagging = [part("a", "sources", 9, None), part("b", "inference", 1, None)]
    assert RunSummary.of_workers(lagging).limited_by == "inference"
    assert (whole.stage_seconds, whole.copies) == (
        {"decode": 3},
        {"results_to_host": {"bytes": 20}},
    )


def test_latencies_of_two_sources():
    slow, fast = LatencyHistogram(), LatencyHistogram()
    slow.add(0.35)
    for _ in range(9):
        fast.add(0.015)
    assert latency_figures([slow, fast]) == {"p50": 0.02, "p99": 0.35, "mean": 0.0485, "max": 0.35}
