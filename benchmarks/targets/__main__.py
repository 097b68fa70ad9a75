"""The speed targets, each beside its yardstick in one run.

Usage: python -m benchmarks.targets MODELS_FOLDER footage.mp4 [--rows ROW ...] [--chart FILE.svg]
Needs nvidia-ml-py and psutil; PyNvVideoCodec for NVDEC alone and the hand-written loop;
ultralytics 8.4.190 or later, lap and torchvision for the peers; and matplotlib for the chart.

A job is `videoinfer run` with YOLOv8n and a tracker, watched from outside. Its rate is that of
lines written from 10% to 90% of the frames. The long file has no tracker, and its rate runs from
the first result to the last. Each row is printed as soon as it is measured. The exit status
is 1 if one could not be.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from .many_models import COPIES, STREAMS
from .measurements import MeasurementError, Measurements
from .scoreboard import Score, draw_chart, line, table

ROWS = "h264 hevc ultralytics ultralytics-hevc handwritten long short models first-result".split()
REAL_TIME_RATE = STREAMS * 30
FIRST_RESULT_SECONDS = 15


class Target(NamedTuple):
    """A row of the table: how to measure its figure and its yardstick, and the ratio to reach."""

    work: str
    figure: Callable[[str], float]
    against: str
    yardstick: Callable[[], float]
    ratio: float
    unit: str = "frames/s"


def targets(options: argparse.Namespace, measure: Measurements) -> dict[str, Target]:
    def job(kind: str) -> Callable[[str], float]:
        return partial(measure.job_rate, kind)

    def nvdec(codec: str) -> tuple[str, Callable[[], float]]:
        return "NVDEC alone", partial(measure.nvdec_alone, codec)

    def ultralytics(codec: str) -> tuple[str, Callable[[], float]]:
        return "Ultralytics track", partial(measure.ultralytics, codec)

    h264 = f"{options.files:,} files, H.264", job("h264")
    hevc = f"{options.files:,} files, HEVC", job("hevc")
    long = f"One {options.long_minutes:g}-minute file, no tracker", job("long")
    short = f"{options.short_files:,} short files", job("short")
    models = f"{STREAMS} streams, {sum(COPIES.values())} models", job("models")
    first = "First result, warm cache", measure.first_result_seconds
    return {
        "h264": Target(*h264, *nvdec("h264"), 0.95),
        "hevc": Target(*hevc, *nvdec("hevc"), 0.85),
        "ultralytics": Target(*h264, *ultralytics("h264"), 7),
        "ultralytics-hevc": Target(*hevc, *ultralytics("hevc"), 7),
        "handwritten": Target(*h264, "a hand-written loop", measure.handwritten, 1),
        "long": Target(*long, "one decoder", measure.one_decoder, 5),
        "short": Target(*short, *nvdec("h264"), 0.6),
        "models": Target(*models, "real time", lambda: REAL_TIME_RATE, 1),
        "first-result": Target(*first, "the limit", lambda: FIRST_RESULT_SECONDS, 1, "s"),
    }


def score_of(row: str, target: Target, job_flags: str) -> Score:
    score = Score(row, target.work, target.against, target.ratio, target.unit, job_flags)

    def attempt(measure: Callable[[], float]) -> float | None:
        try:
            return measure()
        except MeasurementError as error:
            score.errors.append(str(error))
            return None

    score.figure = attempt(partial(target.figure, job_flags))
    score.yardstick = attempt(target.yardstick)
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
    add("models", type=Path, help=f"a folder with {', '.join(COPIES)} as ONNX")
    add("footage", type=Path)
    add("--rows", nargs="+", choices=ROWS, default=ROWS, metavar="ROW", help=", ".join(ROWS))
    add(
        "--job-flags",
        action="append",
        metavar="FLAGS",
        help="more flags for the jobs, as --job-flags='--workers 1'. Repeat it to compare "
        "variants against the same yardsticks; --job-flags= is the default job",
    )
    add("--json", type=Path, metavar="FILE", help="written again after each row")
    add("--chart", type=Path, metavar="FILE.svg")
    add("--files", type=whole, default=96)
    add("--frames", type=whole, default=1800, help="of each file, rounded up to whole clips")
    add("--long-minutes", type=real, default=20)
    add("--short-files", type=whole, default=1000, help="of two seconds each")
    add("--nvdec-processes", type=whole, nargs="+", default=[1, 2, 3], help="of NVDEC alone")
    add("--peer-processes", type=whole, nargs="+", default=[4, 8, 12, 16], help="of Ultralytics")
    add("--loop-processes", type=whole, nargs="+", default=[1], help="of the hand-written loop")
    add("--timeout-seconds", type=real, default=180, help="for each job or yardstick")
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
    with tempfile.TemporaryDirectory() as scratch:
        measurements = Measurements(options, Path(scratch))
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
