"""The jobs and yardsticks behind the speed targets, each measured once and only if asked for."""

import math
import shlex
import tempfile
import time
import traceback
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..command import in_new_process, report, whole_job
from ..peers.nvdec import nvdec_rates, one_decoder_rates
from ..peers.ultralytics_track import ultralytics_rates
from ..workload import encode, fill_folder, repeat, steady_rate, whole_rate
from .many_models import STREAMS, many_models_job

# Longer files repeat a clip of this length, which is far quicker than encoding them.
CLIP_FRAMES = 300
SHORT_FRAMES = 60
MANY_MODELS_FRAMES = 600


class MeasurementError(Exception):
    """A figure could not be measured."""


class Videos(NamedTuple):
    """A folder of inputs, and the number of frames in all of them."""

    folder: Path
    paths: list[Path]
    frame_count: int


def _detector_job(videos: Videos, flags: list[object], device: str, rate_of: Callable) -> dict:
    with tempfile.TemporaryDirectory() as out:
        figures, summary = whole_job(
            videos.folder, Path(out), flags, videos.frame_count, device, rate_of=rate_of
        )
    return figures | {"stage_seconds": summary["stage_seconds"]}


class Measurements:
    """Makes the inputs and runs the jobs and yardsticks. Every method may raise MeasurementError.

    Attributes:
        details: All that each measurement found, or its error, by name.
    """

    def __init__(self, options: Namespace, scratch: Path) -> None:
        self.details: dict[str, dict] = {}
        self._options, self._scratch = options, scratch
        self._model = options.models / "yolov8n.onnx"
        self._made: dict[tuple, Videos] = {}
        frames, short_frames = options.frames, min(options.frames, SHORT_FRAMES)
        self._inputs = {
            "h264": ("h264", options.files, frames),
            "hevc": ("hevc", options.files, frames),
            "long": ("h264", 1, math.ceil(options.long_minutes * 60 * 30)),
            "short": ("h264", options.short_files, short_frames),
            "models": ("h264", STREAMS, min(frames, MANY_MODELS_FRAMES)),
            "warm-up": ("h264", 2, short_frames),
        }

    def job_rate(self, kind: str, job_flags: str) -> float:
        # The warm-up's failure need not be this job's, and only the first result depends on it.
        with suppress(MeasurementError):
            self._job("warm-up", job_flags)
        rate = self._job(kind, job_flags)["rate"]
        if rate is None:
            raise MeasurementError(f"{kind} job: too short to have a rate")
        return rate

    def first_result_seconds(self, job_flags: str) -> float:
        self._job("warm-up", job_flags)
        return self._job("h264", job_flags)["first_result_seconds"]

    def nvdec_alone(self, codec: str) -> float:
        rates = partial(nvdec_rates, process_counts=self._options.nvdec_processes)
        return self._best(f"NVDEC alone, {codec}", codec, rates)

    def one_decoder(self) -> float:
        return self._best("one decoder", "h264", one_decoder_rates)

    def ultralytics(self, codec: str) -> float:
        counts, device = self._options.peer_processes, self._options.device
        rates = partial(ultralytics_rates, self._model, process_counts=counts, device=device)
        return self._best(f"Ultralytics track, {codec}", codec, rates)

    def handwritten(self) -> float:
        rates = partial(_handwritten_rates, self._model, self._options.loop_processes)
        return self._best("hand-written loop", "h264", rates)

    def _job(self, kind: str, job_flags: str) -> dict:
        def measure() -> dict:
            videos, flags, device = self._videos(kind), shlex.split(job_flags), self._options.device
            if kind == "models":
                inputs = self._options.models, videos.folder, videos.frame_count
                figures = self._apart(many_models_job, *inputs, flags, device)
            else:
                flags = ["--model", self._model, *["--track"] * (kind != "long"), *flags]
                # A split file's lines may wait for those before them, and then come all at once.
                rate_of = whole_rate if kind == "long" else steady_rate
                figures = self._apart(_detector_job, videos, flags, device, rate_of)
            # JSON has no NaN.
            return {
                name: None if isinstance(value, float) and math.isnan(value) else value
                for name, value in figures.items()
            }

        return self._once(f"{kind} job {job_flags}".strip(), measure)

    def _best(self, name: str, kind: str, rates_of: Callable[[list[Path]], dict]) -> float:
        def measure() -> dict:
            rates = self._apart(rates_of, self._videos(kind).paths)
            if not any(rates.values()):
                raise RuntimeError("no frame was done in the time measured")
            return {"rate": max(rates.values()), "rates_by_processes": rates}

        return self._once(name, measure)["rate"]

    def _apart(self, function: Callable, *arguments: object):
        return in_new_process(function, *arguments, timeout_seconds=self._options.timeout_seconds)

    def _once(self, name: str, measure: Callable[[], dict]) -> dict:
        """Failures are remembered too, so that no time-out is waited for twice."""
        if name not in self.details:
            started = time.perf_counter()
            try:
                found = measure()
            except Exception as error:
                traceback.print_exc()
                found = {"error": f"{type(error).__name__}: {error}".splitlines()[0]}
            self.details[name] = found | {"seconds_to_measure": time.perf_counter() - started}
            report(name, self.details[name])
        if error := self.details[name].get("error"):
            raise MeasurementError(f"{name}: {error}")
        return self.details[name]

    def _videos(self, kind: str) -> Videos:
        codec, files, frames = shape = self._inputs[kind]
        if shape not in self._made:
            clip_frames = min(frames, CLIP_FRAMES, self._options.frames)
            clip = self._scratch / f"{codec}-{clip_frames}.mp4"
            if not clip.exists():
                unfinished = self._scratch / "encoding.mp4"
                encode(self._options.footage, unfinished, clip_frames, codec).rename(clip)
            times = math.ceil(frames / clip_frames)
            folder = Path(tempfile.mkdtemp(dir=self._scratch), kind)
            paths = fill_folder(folder, files, lambda path: repeat(clip, path, times))
            self._made[shape] = Videos(folder, paths, files * times * clip_frames)
        return self._made[shape]


def _handwritten_rates(model: Path, process_counts: list[int], paths: list[Path]) -> dict:
    # Imported here, so that no other measurement's processes wait for PyTorch.
    from ..peers.handwritten import handwritten_rates

    return handwritten_rates(model, paths, process_counts)
