"""The speed targets, each beside its yardstick in one run.

Usage: python -m benchmarks.targets MODELS_FOLDER footage.mp4 [--rows ROW ...] [--chart FILE.svg]
Needs nvidia-ml-py; PyNvVideoCodec for NVDEC alone and the hand-written loop;
ultralytics 8.4.190 or later, lap and torchvision for the peers; and matplotlib for the chart.

A job is `videoinfer run` with YOLOv8n and a tracker, watched from outside. Its rate is that of
lines written from 10% to 90% of the frames; for the long file, the mixed clips and their loop it
runs from the first result to the last. A live row is `videoinfer serve`, from when every source
has given a result. Each row is printed as soon as it is measured. The exit status is 1 if one
could not be.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from .inputs import EMBEDDER
from .many_models import COPIES
from .measurements import MeasurementError, Measurements, Reading
from .scoreboard import Score, draw_chart, line, table

# By row, the kinds of input that it needs.
ROWS = {
    "h264": ["h264"],
    "launch-to-exit": ["h264"],
    "first-result": ["h264"],
    "hevc": ["hevc"],
    "ultralytics": ["h264"],
    "ultralytics-hevc": ["hevc"],
    "handwritten": ["h264"],
    "long": ["long", "h264"],
    "short": ["short", "h264"],
    "mixed": ["mixed"],
    "embeddings": ["embeddings"],
    "index": ["index", "h264"],
    "rtdetr": ["rtdetr"],
    "models": ["models"],
    "first-result-models": ["models"],
    "capped": ["capped"],
    "capped-4k": ["capped-4k"],
    "live-models": ["live-models"],
    "live-h264": ["live-h264"],
    "live-clips": ["live-clips"],
    "live-hevc": ["live-hevc"],
    "live-rtsp": ["live-rtsp"],
    "overload": ["overload"],
}


class Target(NamedTuple):
    """A row of the table: how to measure its figure and its yardstick, and the ratio to reach."""

    work: str
    figure: Callable[[str], Reading]
    against: str
    yardstick: Callable[[], float]
    ratio: float | None = 1
    unit: str = "frames/s"


def targets(options: argparse.Namespace, measure: Measurements) -> dict[str, Target]:
    def job(kind: str, figure: str = "rate") -> Callable[[str], Reading]:
        return partial(measure.job_figure, kind, figure)

    def nvdec(codec: str) -> tuple[str, Callable[[], float]]:
        return "NVDEC alone", partial(measure.nvdec_alone, codec)

    def ultralytics(codec: str) -> tuple[str, Callable[[], float]]:
        return "Ultralytics track", partial(measure.ultralytics, codec)

    def first_result(work: str, kind: str, seconds: float) -> Target:
        figure = job(kind, "first_result_seconds")
        return Target(f"First result, {work}", figure, "the limit", lambda: seconds, unit="s")

    def capped(work: str, kind: str) -> Target:
        figure, cap = partial(measure.capped_memory, kind), options.cap_gb
        return Target(f"{work}, GPU memory capped", figure, "the cap", lambda: cap, unit="GB")

    def live(work: str, kind: str, figure: str, *goal: object) -> Target:
        title = f"Live: {measure.inputs.shapes[kind].files} {work}"
        return Target(title, partial(measure.live_figure, kind, figure), *goal)

    def delay(work: str, kind: str, milliseconds: float) -> Target:
        return live(f"{work}, p99", kind, "p99_ms", "the limit", lambda: milliseconds, 1, "ms")

    def unindexed() -> float:
        return measure.job_figure("h264", "rate", "").figure

    h264 = f"{options.files:,} files, H.264", job("h264")
    hevc = f"{options.files:,} files, HEVC", job("hevc")
    whole = f"{h264[0]}, launch to exit", job("h264", "launch_to_exit_rate")
    long = f"One {options.long_minutes:g}-minute file, no tracker", job("long")
    short = f"{options.short_files:,} short files", job("short")
    mixed = f"{options.mixed_files:,} short files, mixed encodings", job("mixed")
    embeddings = "An embedding for every object", job("embeddings")
    many = f"{sum(COPIES.values())} models"
    real_time = "real time", lambda: options.streams * 30
    every_frame = "percent_processed", "every frame", lambda: 100, 1, "%"
    return {
        "h264": Target(*h264, *nvdec("h264"), 0.95),
        "launch-to-exit": Target(*whole, *nvdec("h264"), 0.83),
        "first-result": first_result("one model", "h264", 4),
        "hevc": Target(*hevc, *nvdec("hevc"), 0.85),
        "ultralytics": Target(*h264, *ultralytics("h264"), None),
        "ultralytics-hevc": Target(*hevc, *ultralytics("hevc"), 7),
        "handwritten": Target(*h264, "a hand-written loop", measure.handwritten),
        "long": Target(*long, "one decoder", measure.one_decoder, 5),
        "short": Target(*short, *nvdec("h264"), 0.6),
        "mixed": Target(*mixed, "a reconfiguring loop", measure.reconfiguring_loop, 0.8),
        "embeddings": Target(*embeddings, "the goal", lambda: 2400),
        "index": Target(f"{h264[0]}, indexed", job("index"), "the same without", unindexed, 0.85),
        "rtdetr": Target("RT-DETR R50 at 640x640", job("rtdetr"), "the goal", lambda: 1200),
        "models": Target(f"{options.streams} files, {many}", job("models"), *real_time),
        "first-result-models": first_result(many, "models", 15),
        "capped": capped("1080p files", "capped"),
        "capped-4k": capped("4K files", "capped-4k"),
        "live-models": delay(f"streams, {many}", "live-models", 200),
        "live-h264": delay("streams, H.264", "live-h264", 100),
        "live-clips": delay("streams, H.264, all writing clips", "live-clips", 100),
        "live-hevc": delay("streams, HEVC", "live-hevc", 150),
        "live-rtsp": live("RTSP cameras, page and MQTT", "live-rtsp", *every_frame),
        "overload": live("streams, too slow a model", "overload", "rate", *real_time, None),
    }


def score_of(row: str, target: Target, job_flags: str) -> Score:
    score = Score(row, target.work, target.against, target.ratio, target.unit, job_flags)
    try:
        score.figure, score.remark, score.faults = target.figure(job_flags)
    except MeasurementError as error:
        score.errors.append(str(error))
    try:
        score.yardstick = target.yardstick()
    except MeasurementError as error:
        score.errors.append(str(error))
    return score


def positive(kind: type) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not kind(text) > 0:
            raise argparse.ArgumentTypeError(f"{text} is not above 0")
        return kind(text)

    return number


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, whole, real = parser.add_argument, positive(int), positive(float)
    add("models", type=Path, help=f"a folder with {', '.join([*COPIES, EMBEDDER])} as ONNX")
    add("footage", type=Path)
    add("--rows", nargs="+", choices=ROWS, default=list(ROWS), metavar="ROW", help=", ".join(ROWS))
    add(
        "--job-flags",
        action="append",
        metavar="FLAGS",
        help="more flags for jobs and servers, as --job-flags='--workers 1'. Repeat it to compare "
        "variants against the same yardsticks; --job-flags= is the default job",
    )
    add("--json", type=Path, metavar="FILE", help="written again after each row")
    add("--chart", type=Path, metavar="FILE.svg")
    add("--scratch", type=Path, metavar="DIR", help="keeps the inputs for later commands")
    add("--warm", action="store_true", help="skip the jobs that fill the caches")
    add("--live-seconds", type=whole, default=120, help="the overload lasts a quarter as long")
    add("--streams", type=whole, default=96, help="live-h264 has 1.5 times as many, live-hevc 2.5")
    add("--overload-size", type=whole, default=1664, help="the input size that slows the model")
    add("--cap-gb", type=real, default=12, help="the GPU memory that the capped rows leave free")
    add("--files", type=whole, default=96)
    add("--frames", type=whole, default=1800, help="of each file, rounded up to whole clips")
    add("--long-minutes", type=real, default=20)
    add("--short-files", type=whole, default=1000, help="of two seconds each")
    add("--mixed-files", type=whole, default=600, help="likewise")
    add("--nvdec-processes", type=whole, nargs="+", default=[1, 2, 3], help="of NVDEC alone")
    add("--peer-processes", type=whole, nargs="+", default=[4, 8, 12, 16], help="of Ultralytics")
    add("--loop-processes", type=whole, nargs="+", default=[1], help="of the hand-written loop")
    add("--timeout-seconds", type=real, default=180, help="for each job, start or yardstick")
    add("--device", default="cuda", choices=["cuda", "cpu"], help="for the jobs and Ultralytics")
    options = parser.parse_args()
    for path in options.models / "yolov8n.onnx", options.footage:
        if not path.is_file():
            parser.error(f"{path}: no such file")
    for path in options.json, options.chart:
        if path and not path.parent.is_dir():
            parser.error(f"{path.parent}: no such folder")
    return options


def main() -> None:
    options, scores = parse_options(), []
    with tempfile.TemporaryDirectory() as temporary:
        measurements = Measurements(options, options.scratch or Path(temporary))
        measurements.make_inputs({kind for row in options.rows for kind in ROWS[row]})
        all_targets = targets(options, measurements)
        for row in options.rows:
            for job_flags in options.job_flags or [""]:
                scores.append(score_of(row, all_targets[row], job_flags))
                print(line(scores[-1]), flush=True)
                if options.json:
                    results = {
                        "options": vars(options),
                        "rows": [score.as_json() for score in scores],
                        "measurements": measurements.details,
                    }
                    options.json.write_text(json.dumps(results, indent=2, default=str) + "\n")
    print(f"\n{table(scores)}", flush=True)
    if options.chart:
        cards = {found["gpu"] for found in measurements.details.values() if "gpu" in found}
        draw_chart(scores, ", ".join(sorted(cards)), options.chart)
    sys.exit(any(score.verdict == "failed" for score in scores))


if __name__ == "__main__":
    main()
