"""Single stages at their own best pace: NVDEC, the engine, and our kernels."""

import queue
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from unittest import mock

import av
from av.codec.hwaccel import HWAccel

import videoinfer as vi
from videoinfer.devices import open_device
from videoinfer.media.decode.hardware.nvdec import NvdecPool
from videoinfer.media.decode.reader import VideoReader
from videoinfer.models.loading import load_model
from videoinfer.models.roi_table import letterbox, upload_rows, whole_frame
from videoinfer.models.settings import model
from videoinfer.models.tasks.base import GpuBatch
from videoinfer.runtime.steps.tracking import TrackStep

from .workload import steady_rate


def decode_alone(paths: list[Path], threads: int = 16) -> float:
    """Bare PyAV, each thread keeping one NVDEC decoder and throwing its frames away."""
    device, counts, waiting = open_device("cuda"), [0] * threads, queue.SimpleQueue()
    for path in [*paths, *[None] * threads]:
        waiting.put(path)

    def decode(thread: int) -> None:
        options = {"primary_ctx": "0", "current_ctx": "1"}
        acceleration = HWAccel("cuda", "0", False, options, is_hw_owned=True)
        with device.activate():
            decoder = av.CodecContext.create("h264", "r", acceleration)
            decoder.thread_count = 1
            while path := waiting.get():
                with av.open(path) as container:
                    if not decoder.is_open:
                        decoder.extradata = container.streams.video[0].codec_context.extradata
                    for packet in container.demux(video=0):
                        counts[thread] += len(decoder.decode(packet))
                decoder.flush_buffers()

    samples = []
    with ThreadPoolExecutor(threads) as pool:
        futures = [pool.submit(decode, thread) for thread in range(threads)]
        while not all(future.done() for future in futures):
            time.sleep(0.05)
            samples.append((time.perf_counter(), sum(counts)))
        for future in futures:
            future.result()
    return steady_rate(samples)


def model_stages(file: Path, video: Path, engine: str) -> dict[str, float]:
    """Frames a second of each stage by itself, on one stream, in full batches of real frames."""
    device = open_device("cuda")
    stream = device.stream()
    loaded = load_model(model(file), device, [stream], engine, 8)
    with device.activate():
        reader = VideoReader(video, codec_threads=1, hardware=NvdecPool(0, capacity=1))
        pictures = [frame[1] for frame in islice(iter(reader.read, None), loaded.batch_size)]
        format, resampler = pictures[0].format, loaded.description.resampler
        size = loaded.description.sizes.fitting(format.width, format.height)
        rows = letterbox(
            format, whole_frame(format).repeat(len(pictures), 0), size, loaded.settings
        )
        images, outputs = loaded.prepare(stream, size)[len(pictures)]

        def table():
            return upload_rows(stream, pictures, rows)

        def rate(queue_batch) -> float:
            seconds = []
            for _ in range(5):
                started = time.perf_counter()
                for _ in range(30):
                    queue_batch()
                stream.wait()
                seconds.append((time.perf_counter() - started) / 30)
            return len(pictures) / statistics.median(seconds)

        rates = {
            "preprocess": rate(lambda: resampler.launch(stream, table(), images)),
            "engine": rate(lambda: loaded.engine.run(images, outputs, stream)),
            "postprocess": rate(
                lambda: loaded.task.launch(GpuBatch(stream, table(), rows, outputs, size))
            ),
        }
        reader.close()
    return rates


def tracking_cost(file: Path, videos: list[Path], engine: str) -> dict[str, float]:
    with vi.Pipeline(vi.Graph(lambda s: s.infer(file).track()), engine=engine) as pipeline:
        return step_cost(TrackStep, pipeline, videos)


def step_cost(kind: type, pipeline: vi.Pipeline, videos: list[Path]) -> dict[str, float]:
    """The processor time of the steps of one kind inside a running pipeline."""
    step, seconds = kind.__call__, []

    def timed(*arguments) -> bool:
        started = time.thread_time()
        done = step(*arguments)
        seconds.append(time.thread_time() - started)
        return done

    with mock.patch.object(kind, "__call__", timed):
        for video in videos:
            pipeline.add_source(video)
        counts = [len(result.objects) for result in pipeline]
    return {"us_per_frame": sum(seconds) / len(counts) * 1e6, "objects": statistics.mean(counts)}
