"""The folder job in one process on an NVIDIA GPU, beside its stages alone, in one run.

Usage: python -m benchmarks.micro.stages yolov8n.onnx footage.mp4
Needs nvidia-ml-py.
"""

import argparse
import json
import queue
import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from unittest import mock

import av
from av.codec.hwaccel import HWAccel

import videoinfer as vi
from videoinfer.devices import open_device
from videoinfer.graph.ops.track import TrackStep
from videoinfer.media.decode.hardware.nvdec import NvdecPool
from videoinfer.media.decode.session import DecodeOptions
from videoinfer.media.decode.video_reader import VideoReader
from videoinfer.models.loading import load_model
from videoinfer.models.preprocess import letterbox, upload_rows, whole_frame
from videoinfer.models.settings import model
from videoinfer.models.tasks.base import GpuBatch

from ..command import in_new_process, report, watch, whole_job
from ..workload import make_folder, steady_rate

VARIANTS = {"640x384": {}, "640x640": {"stride": 640}}
# What the libraries take before they have done any of our work.
LIBRARIES = """
import av, cupy, cv2, onnx, onnxruntime, time, torch
torch.nn.Conv2d(8, 8, 3).cuda().half()(torch.ones(1, 8, 8, 8).cuda().half()).cpu()
time.sleep(0.5)
"""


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
        reader = VideoReader(video, DecodeOptions(hardware=NvdecPool(0, capacity=1)))
        pictures = [frame[1] for frame in islice(iter(reader.read, None), loaded.batch_size)]
        format, preprocess = pictures[0].format, loaded.description.preprocess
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
            "preprocess": rate(lambda: preprocess.launch(stream, table(), images)),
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
    """The processor time of one kind of step inside a running pipeline."""
    update, seconds = kind.__call__, []

    def timed(*arguments):
        started = time.thread_time()
        done = update(*arguments)
        seconds.append(time.thread_time() - started)
        return done

    with mock.patch.object(kind, "__call__", timed):
        for video in videos:
            pipeline.add_source(video)
        counts = [len(result.objects) for result in pipeline]
    return {"us_per_frame": sum(seconds) / len(counts) * 1e6, "objects": statistics.mean(counts)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="YOLOv8n with free batch, height and width")
    parser.add_argument("footage", type=Path)
    parser.add_argument("--files", type=int, default=96)
    parser.add_argument("--frames", type=int, default=600)
    parser.add_argument("--engine", default="torch")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        videos = Path(scratch, "videos")
        paths = make_folder(options.footage, videos, options.files, options.frames)
        ceiling = in_new_process(decode_alone, paths)
        report("decode alone, frames/s", ceiling)
        libraries = watch([sys.executable, "-c", LIBRARIES])
        report("libraries alone", {key: libraries[key] for key in ("gpu_gb", "ram_gb")})
        for name, settings in VARIANTS.items():
            model = Path(shutil.copy(options.model, Path(scratch, f"{name}.onnx")))
            model.with_suffix(".json").write_text(json.dumps(settings))
            stages = in_new_process(model_stages, model, paths[0], options.engine)
            report(f"{name} stages alone, frames/s", stages)
            flags = ["--model", model, "--engine", options.engine, "--workers", 1]
            job, _ = whole_job(videos, Path(scratch, name), flags, options.files * options.frames)
            report(f"{name} job", job | {"share_of_decode_alone": job["rate"] / ceiling})
        report("tracking", in_new_process(tracking_cost, options.model, paths[:16], options.engine))


if __name__ == "__main__":
    main()
