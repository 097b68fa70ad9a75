"""What zones, lines and --video cost a folder job, each beside its yardstick in one run.

Usage: python -m benchmarks.outputs yolov8n.onnx footage.mp4 [--device cpu --files 2 --frames 100]
Needs nvidia-ml-py and psutil.
"""

import argparse
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av

import videoinfer as vi
from videoinfer.devices import open_device
from videoinfer.media.encoding.contexts import nvenc_gpu
from videoinfer.media.encoding.encoder import Encoder, Setup
from videoinfer.media.encoding.options import EncodeOptions
from videoinfer.runtime.steps.counting import CountStep
from videoinfer.runtime.studio import codec_threads
from videoinfer.runtime.tuning import Tuning

from .command import in_new_process, report, whole_job
from .stages import step_cost
from .workload import make_folder


def encoder_alone(annotated: Path, files: int, device_name: str) -> dict:
    """The job's encoders, as many at once and with its settings, on its frames held in memory."""
    device = open_device(device_name)
    with av.open(annotated) as container:
        frames = [frame.to_ndarray(format="nv12") for frame in container.decode(video=0)]
    at_once = min(files, Tuning.for_device(device).open_sources)
    setup = Setup((1920, 1080), 30, EncodeOptions(), nvenc_gpu(device), codec_threads(at_once))

    def encode(_: int) -> str:
        encoder = Encoder(setup, live=False)
        for index, frame in enumerate(frames):
            encoder.encode(frame, index / 30)
        list(encoder.drain())
        return encoder.name

    started = time.perf_counter()
    with ThreadPoolExecutor(at_once) as pool:
        names = sorted(set(pool.map(encode, range(files))))
    return {"rate": files * len(frames) / (time.perf_counter() - started), "encoders": names}


def counting_cost(script: Path, videos: list[Path], device: str, engine: str) -> dict:
    with vi.Pipeline(vi.Graph.from_lua(script), device=device, engine=engine) as pipeline:
        return step_cost(CountStep, pipeline, videos)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("footage", type=Path)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--files", type=int, default=96)
    parser.add_argument("--video-files", type=int, default=16)
    parser.add_argument("--frames", type=int, default=600)
    parser.add_argument(
        "--rounds", type=int, default=2, help="of the job with and without counting"
    )
    options = parser.parse_args()
    device, frames = options.device, options.frames
    engine = "onnxruntime" if device == "cpu" else "torch"

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        paths = make_folder(options.footage, folder / "videos", options.files, frames)
        shutil.copy(options.model, folder / "model.onnx")
        text = Path(__file__).with_name("counting.lua").read_text()
        scripts = {counting: folder / f"{counting}.lua" for counting in ("false", "true")}
        for counting, script in scripts.items():
            script.write_text(text.replace("COUNTING", counting))

        def job(videos: Path, count: int, *flags: object, **options: bool) -> tuple:
            out, flags = Path(tempfile.mkdtemp(dir=folder)), ["--engine", engine, *flags]
            return *whole_job(videos, out, flags, count * frames, device, **options), out

        rates = {counting: [] for counting in scripts}
        for _ in range(options.rounds):
            for counting, script in scripts.items():
                rates[counting].append(
                    job(folder / "videos", len(paths), "--graph", script)[0]["rate"]
                )
        if options.rounds:
            cost = 1 - statistics.mean(rates["true"]) / statistics.mean(rates["false"])
            report("frames/s by whether it counts", rates | {"cost": cost})
        report(
            "line and zone",
            in_new_process(counting_cost, scripts["true"], paths[:16], device, engine),
        )

        for path in paths[options.video_files :]:
            path.unlink()
        count = min(len(paths), options.video_files)
        flags = "--graph", scripts["true"], "--video"
        figures, summary, out = job(folder / "videos", count, *flags, zero_copy=False)
        alone = in_new_process(encoder_alone, out / "000.mp4.annotated.mp4", count, device)
        report("encoder alone", alone)
        # From the first frame until the last video is whole, as the encoder alone is timed.
        rate = summary["processed_per_second"]
        shares = {"whole_rate": rate, "share_of_encoder_alone": rate / alone["rate"]}
        about = {"stages": summary["stage_seconds"], **summary["sources"]["000.mp4"]["videos"][0]}
        report("job with --video", figures | shares | about)


if __name__ == "__main__":
    main()
