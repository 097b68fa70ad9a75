"""What zones, lines and --video cost a folder job, each beside its yardstick in one run.

Usage: python -m benchmarks.micro.outputs yolov8n.onnx footage.mp4 [--device cpu --files 1]
On a GPU it needs nvidia-ml-py.
"""

import argparse
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

import videoinfer as vi
from videoinfer.devices import open_device
from videoinfer.graph.ops.counting import CountStep
from videoinfer.media.encode.backends import EncodeOptions, nvenc_gpu
from videoinfer.media.encode.encoder import Encoder, EncoderSetup
from videoinfer.media.encode.file_writer import FileWriter
from videoinfer.sinks.encoder_pool import codec_threads

from ..command import in_new_process, report, whole_job
from ..workload import make_folder
from .stages import step_cost


def drawn_frames(script: Path, video: Path, device: str, engine: str) -> list[np.ndarray]:
    """What the job's encoder is given. Its own output, decoded, would be easier to encode."""
    frames, graph = [], vi.Graph.from_lua(script)
    with (
        mock.patch.object(FileWriter, "write", lambda _, nv12, __: frames.append(nv12.copy())),
        mock.patch.object(FileWriter, "finish"),
        vi.Pipeline(graph, device=device, engine=engine, out=script.parent) as pipeline,
    ):
        pipeline.add_source(video, params={"video": True})
        if len(list(pipeline)) != len(frames):
            raise RuntimeError(f"only {len(frames)} frames were drawn")
    return frames


def encoder_alone(script: Path, video: Path, files: int, device_name: str, engine: str) -> dict:
    """The job's encoders, as many at once and with its settings, on its frames held in memory."""
    device, frames = open_device(device_name), drawn_frames(script, video, device_name, engine)
    setup = EncoderSetup((1920, 1080), 30, EncodeOptions(), nvenc_gpu(device), codec_threads(files))

    def encode(_: int) -> str:
        encoder = Encoder(setup, live=False)
        for index, frame in enumerate(frames):
            encoder.encode(frame, index / 30)
        list(encoder.drain())
        return encoder.name

    started = time.perf_counter()
    with ThreadPoolExecutor(files) as pool:
        names = sorted(set(pool.map(encode, range(files))))
    return {"rate": files * len(frames) / (time.perf_counter() - started), "encoders": names}


def counting_cost(script: Path, videos: list[Path], device: str, engine: str) -> dict:
    with vi.Pipeline(vi.Graph.from_lua(script), device=device, engine=engine) as pipeline:
        return step_cost(CountStep, pipeline, videos)


def alternating(samples: list[tuple[float, int]], counted: list[bool], block_frames: int) -> dict:
    """The rates of one job's blocks of files, and the cost of counting between neighbours."""
    seconds, frames = np.transpose(samples)
    # Around a block's ends, its files run beside its neighbours'.
    marks = (np.arange(len(counted))[:, None] + [0.15, 0.85]) * block_frames
    rates = 0.7 * block_frames / np.diff(seconds[np.searchsorted(frames, marks)]).ravel()
    # The first block opens the decoders.
    rates, is_counted = rates[1:], np.array(counted[1:])
    costs = 1 - rates[is_counted] / rates[~is_counted]
    return {
        "with": rates[is_counted].tolist(),
        "without": rates[~is_counted].tolist(),
        "cost": costs.mean(),
        "standard_error": costs.std(ddof=1) / len(costs) ** 0.5,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("footage", type=Path)
    parser.add_argument("--device", default="cuda")
    parser.add_argument(
        "--files", type=int, default=16, help="for video; a block has twice as many"
    )
    parser.add_argument("--frames", type=int, default=600)
    parser.add_argument("--pairs", type=int, default=8, help="of blocks with and without counting")
    options = parser.parse_args()
    device, frames, files = options.device, options.frames, options.files
    engine = "onnxruntime" if device == "cpu" else "torch"

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        [clip] = make_folder(options.footage, folder / "clip", 1, frames)
        shutil.copy(options.model, folder / "model.onnx")
        script = Path(shutil.copy(Path(__file__).with_name("counting.lua"), folder))

        def copies(counted: list[bool]) -> Path:
            videos = Path(tempfile.mkdtemp(dir=folder))
            for index, counts in enumerate(counted):
                (videos / f"{index:04}{' counted' * counts}.mp4").hardlink_to(clip)
            return videos

        def job(videos: Path, *flags: str, **options: object) -> tuple:
            out, total = Path(tempfile.mkdtemp(dir=folder)), len(list(videos.iterdir())) * frames
            flags = "--engine", engine, "--graph", script, "--workers", 1, *flags
            return whole_job(videos, out, flags, total, device, **options)

        # Separate jobs differ by more than counting costs, so blocks take turns within one.
        blocks = [block % 4 in (2, 3) for block in range(1 + 2 * options.pairs)]
        rate_of = partial(alternating, counted=blocks, block_frames=2 * files * frames)
        videos = copies([True] * files)
        paths = sorted(videos.iterdir())
        if options.pairs:
            figures, _ = job(copies(np.repeat(blocks, 2 * files).tolist()), rate_of=rate_of)
            report("frames/s by whether it counts", figures["rate"])
            report("line and zone", in_new_process(counting_cost, script, paths, device, engine))

        figures, summary = job(videos, "--video", "--open-sources", files, zero_copy=False)
        [video] = summary["sources"][paths[0].name]["videos"]
        alone = in_new_process(encoder_alone, script, paths[0], files, device, engine)
        report("encoder alone", alone)
        # From the first frame until the last video is whole, as the encoder alone is timed.
        rate = summary["processed_per_second"]
        shares = {"whole_rate": rate, "share_of_encoder_alone": rate / alone["rate"]}
        report("job with --video", figures | shares | video | {"stages": summary["stage_seconds"]})


if __name__ == "__main__":
    main()
