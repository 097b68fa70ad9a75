"""Order, accounting, back-pressure, failure and shutdown."""

import itertools
import random
import shutil
import subprocess
import sys
import threading
import time

import pytest

import videoinfer as vi
from tests.support.clips import Clip
from videoinfer.media.decode.video_reader import VideoReader
from videoinfer.models.loaded import LoadedModel


def graph_of(model, **options):
    return vi.Graph(lambda stream: stream.infer(model, **options))


def check_all(videos, results, every=1):
    for name, clip in videos.clips.items():
        clip.check([result for result in results if result.source == name], every)


def counts(source):
    return [source[key] for key in ("frames", "processed", "skipped", "dropped", "failed")]


def wait_until_still(read):
    previous = None
    while (current := read()) != previous or not current:
        previous = current
        time.sleep(0.5)
    return current


def test_a_folder_on_every_device_and_engine(backend, videos, shapes_model):
    check_all(videos, list(vi.run(videos.folder, model=shapes_model, **backend)))


def test_order_holds_when_batches_finish_out_of_order(
    each_device, videos, shapes_model, monkeypatch
):
    detect, delays = LoadedModel.run, random.Random(0)

    def slowly(*arguments):
        time.sleep(delays.choice([0, 0, 0.03]))
        return detect(*arguments)

    monkeypatch.setattr(LoadedModel, "run", slowly)
    model = vi.model(shapes_model, batch_size=3)
    check_all(videos, list(vi.run(videos.folder, model=model, **each_device)))


def test_a_file_without_credits_waits_for_no_batch(shapes_model, tmp_path):
    """Or it would take one timeout for each 32 frames."""
    model = vi.model(shapes_model, size=160, batch_size=64, batch_timeout_seconds=10)
    with vi.Pipeline(graph_of(model), device="cpu") as pipeline:
        pipeline.add_source(Clip(frames=100).write(tmp_path / "a.mp4"))
        (timeout := threading.Timer(9, pipeline.close)).start()
        frames = [result.frame for result in itertools.islice(pipeline, 64)]
        timeout.cancel()
    assert frames == list(range(64))


def test_batches_span_sources(shapes_model, tmp_path):
    clip = Clip(frames=2)
    with vi.Pipeline(
        graph_of(vi.model(shapes_model, batch_size=8, batch_timeout_seconds=10)), device="cpu"
    ) as pipeline:
        for index in range(4):
            pipeline.add_source(clip.write(tmp_path / f"{index}.mp4"))
        assert len(list(pipeline)) == 8
    assert pipeline.summary()["models"]["shapes"]["batches"] == 1


def test_every_and_the_summary(each_device, videos, shapes_model):
    with vi.Pipeline(graph_of(shapes_model, every=3), **each_device) as pipeline:
        pipeline.add_source(videos.folder)
        check_all(videos, list(pipeline), every=3)
    summary = pipeline.summary()
    assert counts(summary["sources"]["a.mp4"]) == [40, 14, 26, 0, 0]
    model = summary["models"]["shapes"]
    assert (model["engine"], model["images"]) == (each_device["engine"], 14 + 5 + 3)
    assert set(model["input_sizes"]) == {"320x256", "320x192", "256x320"}


@pytest.mark.parametrize(
    ("options", "label"), [({"confidence": 0.8}, "rectangle"), ({"labels": ["patch"]}, "patch")]
)
def test_confidence_and_labels(videos, shapes_model, options, label):
    results = list(
        vi.run(videos.folder / "gate/c.MKV", model=shapes_model, device="cpu", **options)
    )
    assert [list(result.objects.labels) for result in results] == [[label]] * 7


def test_each_source_has_its_own_graph_and_models_join(each_device, videos, shapes_model):
    red, green = (
        vi.model(shapes_model, name=label, labels=[label]) for label in ("rectangle", "patch")
    )

    def graph(stream):
        stream.infer(red, every=2)
        if stream.name == "gate":
            stream.infer(green, every=3)

    with vi.Pipeline(vi.Graph(graph), **each_device) as pipeline:
        for name in ("gate", "yard"):
            pipeline.add_source(videos.folder / "gate/c.MKV", name=name)
        found = {(result.source, result.frame): list(result.objects.models) for result in pipeline}
    both, first, second = ["rectangle", "patch"], ["rectangle"], ["patch"]
    gate = {
        ("gate", 0): both,
        ("gate", 2): first,
        ("gate", 3): second,
        ("gate", 4): first,
        ("gate", 6): both,
    }
    assert found == gate | {("yard", frame): first for frame in (0, 2, 4, 6)}


def test_bad_files_fail_alone(each_device, videos, shapes_model, tmp_path, caplog):
    shutil.copytree(videos.folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "text.mkv").write_text("not a video\n" * 99)
    with vi.Pipeline(graph_of(shapes_model), **each_device) as pipeline:
        pipeline.add_source(tmp_path)
        pipeline.add_source(tmp_path / "absent.mp4")
        check_all(videos, list(pipeline))
    for name in ("empty.mp4", "text.mkv", "absent.mp4"):
        source = pipeline.summary()["sources"][name]
        assert source["status"] == "failed" and source["message"].startswith(f"{name}: ")
        assert source["message"] in caplog.text


def test_run_raises_if_nothing_could_be_read(shapes_model, tmp_path):
    (tmp_path / "empty.mp4").touch()
    with pytest.raises(vi.SourceError, match=r"empty\.mp4"):
        list(vi.run(tmp_path, model=shapes_model, device="cpu"))


@pytest.mark.parametrize(("owner", "method"), [(LoadedModel, "run"), (VideoReader, "read")])
def test_an_exception_on_a_pool_thread_reaches_the_caller(
    videos, shapes_model, monkeypatch, owner, method
):
    original, calls = getattr(owner, method), iter(range(1000))

    def failing(*arguments, **options):
        if next(calls) == 9:
            raise ZeroDivisionError("planted")
        return original(*arguments, **options)

    monkeypatch.setattr(owner, method, failing)
    pipeline = vi.Pipeline(graph_of(shapes_model), device="cpu")
    pipeline.add_source(videos.folder)
    with pytest.raises(ZeroDivisionError, match="planted"):
        list(pipeline)
    sources = pipeline.summary()["sources"]
    assert "planted" in sources["a.mp4"]["message"]
    assert all(counts(source)[0] == sum(counts(source)[1:]) for source in sources.values())


def test_reading_waits_for_a_slow_consumer_and_loses_nothing(each_device, shapes_model, tmp_path):
    clip = Clip(frames=100)
    with vi.Pipeline(graph_of(shapes_model), **each_device) as pipeline:
        pipeline.add_source(clip.write(tmp_path / "long.mp4"))
        assert wait_until_still(lambda: pipeline.summary()["sources"]["long.mp4"]["frames"]) <= 32
        first = next(iter(pipeline))
        clip.check([first, *pipeline])


def test_short_files_do_not_pile_up_before_a_slow_consumer(shapes_model, tmp_path):
    path = Clip(frames=1).write(tmp_path / "short.mp4")
    with vi.Pipeline(graph_of(shapes_model), device="cpu") as pipeline:
        for _ in range(300):
            pipeline.add_source(path)
        read = wait_until_still(
            lambda: sum(s["frames"] for s in pipeline.summary()["sources"].values())
        )
        assert read < 300
        assert len({result.source for result in pipeline}) == 300


def test_closing_from_another_thread_ends_the_iteration(videos, shapes_model):
    model = vi.model(shapes_model, batch_size=256, batch_timeout_seconds=10)
    pipeline = vi.Pipeline(graph_of(model), device="cpu")
    pipeline.add_source(videos.folder / "gate/c.MKV")
    closer = threading.Timer(0.3, pipeline.close)
    closer.start()
    assert list(pipeline) == []
    pipeline.close()
    assert pipeline.summary()["sources"]["c.MKV"]["status"] == "failed"
    with pytest.raises(vi.SettingsError, match="closed"):
        pipeline.add_source(videos.folder)
    closer.join()


def test_leaving_the_loop_stops_the_threads(each_device, videos, shapes_model):
    for _ in vi.run(videos.folder, model=shapes_model, **each_device):
        assert any("videoinfer" in thread.name for thread in threading.enumerate())
        break
    assert not any("videoinfer" in thread.name for thread in threading.enumerate())


def test_a_program_that_never_closes_still_exits_cleanly(videos, shapes_model):
    program = "import sys, videoinfer as vi; r = vi.run(sys.argv[1], model=sys.argv[2]); next(r)"
    outcome = subprocess.run(
        [sys.executable, "-c", program, videos.folder, shapes_model], timeout=120
    )
    assert outcome.returncode == 0


def test_importing_loads_no_heavy_library():
    program = "import sys, videoinfer; print({'av', 'cupy', 'numpy', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
    assert all(getattr(vi, name) for name in vi.__all__)


def test_describing_a_graph_loads_no_engine(shapes_model):
    program = (
        "import sys, videoinfer as vi; model = vi.model(sys.argv[1], engine='onnxruntime'); "
        "vi.Graph(lambda stream: stream.infer(model)); "
        "print({'onnx', 'onnxruntime'} & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, shapes_model], text=True)
    assert printed == "set()\n"


def test_copies_are_counted(emulated_tensorrt, videos, shapes_model):
    def copies(engine):
        with vi.Pipeline(graph_of(shapes_model), engine=engine) as pipeline:
            pipeline.add_source(videos.folder / "gate/c.MKV")
            list(pipeline)
        assert "NVDEC" in pipeline.summary()["sources"]["c.MKV"]["software_reason"]
        return {name: total["bytes"] for name, total in pipeline.summary()["copies"].items()}

    totals = copies("tensorrt")
    assert totals["pixels_to_device"] == 7 * 240 * 320 * 1.5
    assert totals["tensors_to_host"] == totals["pixels_to_host"] == 0
    assert copies("onnxruntime")["tensors_to_device"] == 7 * 6 * (320 * 256 * 21 // 1024) * 4


def test_zero_copy_refuses_what_needs_a_copy(emulated_tensorrt, videos, shapes_model):
    options = {"model": shapes_model, "require_zero_copy": True}
    with pytest.raises(vi.SourceError, match="zero copy is required, but NVDEC"):
        list(vi.run(videos.folder, **options))
    with pytest.raises(vi.DeviceError, match="zero copy is required, but the onnxruntime engine"):
        list(vi.run(videos.folder, engine="onnxruntime", **options))
    with pytest.raises(vi.SettingsError, match="the device is cpu"):
        list(vi.run(videos.folder, device="cpu", **options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "gpu"}, "not one of auto, cpu"),
        ({"engine": "trt"}, "not one of auto, onnxruntime"),
        ({"every": 0}, "every cannot be 0"),
        ({"confidence": 25}, "confidence cannot be 25"),
    ],
)
def test_bad_arguments(videos, shapes_model, options, message):
    with pytest.raises(vi.SettingsError, match=message):
        list(vi.run(videos.folder, model=shapes_model, **options))


@pytest.mark.parametrize("moment", ["warm_up", "ready"])
def test_closing_during_reconfigure_says_so(moment, shapes_model, videos, monkeypatch):
    pipeline = vi.Pipeline(graph_of(shapes_model), device="cpu")
    pipeline.add_source(videos.folder / "a.mp4", pace="loop")
    next(iter(pipeline))
    store, caller = pipeline._core.store, threading.current_thread()
    method = getattr(store, moment)

    def after_closing(*arguments, **options):
        if threading.current_thread() is caller:
            pipeline.close()
        return method(*arguments, **options)

    monkeypatch.setattr(store, moment, after_closing)
    with pytest.raises(vi.SettingsError, match="the pipeline is closed"):
        pipeline.reconfigure(graph_of(shapes_model, every=2))
