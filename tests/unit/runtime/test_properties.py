"""Order and accounting under seeded delays and failures."""

import random
import time
from collections import defaultdict

import pytest

import videoinfer as vi
from tests.support.clips import Clip
from tests.support.jobs import tuned
from videoinfer.media.decode.video_reader import VideoReader
from videoinfer.models.loaded import LoadedModel
from videoinfer.runtime.pool_sizes import PoolSizes

LENGTHS = [1, 2, 17, 40, 65]


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lengths")
    return {n: Clip(frames=n).write(folder / f"{n}.mp4") for n in LENGTHS}


@pytest.mark.parametrize("seed", range(12))
def test_order_and_accounting(seed, clips, shapes_model, colour_model, monkeypatch):
    rng = random.Random(seed)
    names = [f"s{index}" for index in range(rng.randint(1, 9))]
    length = {name: rng.choice(LENGTHS) for name in names}
    every = {name: rng.choice([1, 1, 2, 5, 70]) for name in names}
    bad_frames = {name: set(rng.sample(range(65), rng.choice([0, 0, 9]))) for name in names}
    read_fails_at = {n: rng.choice([None, rng.randrange(n)]) for n in LENGTHS}
    fatal_batch = rng.choice([None, None, rng.randrange(60)])
    burst = rng.choice([1, 3, 16])
    pools = {key: rng.randint(1, 4) for key in ("decode_threads", "open_sources", "streams")}
    monkeypatch.setattr(PoolSizes, "for_device", tuned(**pools))
    monkeypatch.setattr(PoolSizes, "batch_frames", lambda *_: burst)

    def dawdle():
        time.sleep(rng.choice([0] * 8 + [0.001, 0.01]))

    open_reader, read, run = VideoReader.__init__, VideoReader.read, LoadedModel.run
    batches = iter(range(10**6))

    def counting_open(reader, path, *arguments, **options):
        reader.fails_at, reader.reads = read_fails_at[int(path.stem)], 0
        open_reader(reader, path, *arguments, **options)

    def shaky_read(reader, **options):
        dawdle()
        if reader.reads == reader.fails_at:
            raise vi.SourceError("planted")
        reader.reads += 1
        return read(reader, **options)

    def shaky_run(*arguments):
        dawdle()
        if next(batches) == fatal_batch:
            raise ZeroDivisionError
        return run(*arguments)

    monkeypatch.setattr(VideoReader, "__init__", counting_open)
    monkeypatch.setattr(VideoReader, "read", shaky_read)
    monkeypatch.setattr(LoadedModel, "run", shaky_run)
    detector = vi.model(shapes_model, size=160, batch_size=rng.choice([1, 4]))
    ruled, delivered = defaultdict(list), defaultdict(list)

    def rule(frame):
        ruled[frame.source].append(frame.frame)
        if frame.frame in bad_frames[frame.source]:
            raise ValueError("planted")

    def graph(stream):
        stream.infer(detector, every=every[stream.name]).track().infer(colour_model).rule(rule)

    cut_short = False
    with vi.Pipeline(vi.Graph(graph), device="cpu") as pipeline:
        for name in names:
            pipeline.add_source(clips[length[name]], name=name)
        try:
            for result in pipeline:
                dawdle()
                delivered[result.source].append(result.frame)
                assert bool(result.error) == (result.frame in bad_frames[result.source])
                if not result.error:
                    left = result.objects[result.objects.labels == "rectangle"].xyxy[0, 0]
                    assert abs(left - Clip().boxes(result.frame)["rectangle"][0]) < 4
        except ZeroDivisionError:
            cut_short = True

    for name, report in pipeline.summary()["sources"].items():
        fails_at = read_fails_at[length[name]]
        readable = length[name] if fails_at is None else fails_at
        due, got = list(range(0, readable, every[name])), delivered[name]
        assert got == due[: len(got)] and ruled[name] == due[: len(ruled[name])]
        assert report["processed"] == len(set(got) - bad_frames[name])
        parts = [report[key] for key in ("processed", "skipped", "dropped", "failed")]
        assert report["frames"] == sum(parts) and min(parts) >= 0
        flawless = fails_at is None and not bad_frames[name] & set(due)
        if cut_short:
            assert report["status"] != "ok" or (flawless and got == due)
        else:
            assert (got, report["frames"]) == (due, readable)
            assert report["skipped"] == readable - len(due)
            assert (report["status"] == "ok") == flawless
