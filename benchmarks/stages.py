"""Single stages at their own best pace: NVDEC, the engine, and our kernels."""

import queue
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import av
from av.codec.hwaccel import HWAccel

from videoinfer.devices import open_device
from videoinfer.media.nvdec import NvdecPool
from videoinfer.media.reader import VideoReader
from videoinfer.models.loading import load_detector
from videoinfer.models.rows import upload_rows
from videoinfer.models.settings import model

from .workload import steady_rate


def decode_alone(paths: list[Path], threads: int = 16) -> float:
    """Bare PyAV, each thread keeping one NVDEC decoder and throwing its frames away."""
    device, counts, waiting = open_device("cuda"), [0] * threads, queue.SimpleQueue()
    for path in [*paths, *[None] * threads]:
        waiting.put(path)

    def decode(thread: int) -> None:
        options = {"primary_ctx": "0", "current_ctx": "1"}
        acceleration = HWAccel("cuda", "0", False, options, is_hw_owned=True)
        with device.working():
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
    with device.working():
        detector = load_detector(model(file), device, stream, engine, 8)
        reader = VideoReader(video, codec_threads=1, nvdec=NvdecPool(0, capacity=1))
        pictures = [frame[1] for frame in islice(iter(reader.read, None), detector.batch_size)]
        placements = [detector.placement(picture.format) for picture in pictures]
        size, description = placements[0].size, detector.description
        images, outputs = detector.prepare(stream, size)[len(pictures)]

        def rows():
            return upload_rows(stream, pictures, placements)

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
            "preprocess": rate(lambda: description.preprocessor.launch(stream, rows(), images)),
            "engine": rate(lambda: detector.engine.run(images, outputs, stream)),
            "postprocess": rate(lambda: description.selector.launch(stream, rows(), outputs, size)),
        }
        reader.close()
    return rates
