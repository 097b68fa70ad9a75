"""The jobs and yardsticks behind the speed targets, each measured once and only if asked for."""

import math
import multiprocessing
import shlex
import tempfile
import time
import traceback
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..command import in_new_process, report, whole_job
from ..peers.nvdec import nvdec_rates, one_decoder_rates, reconfiguring_rate
from ..peers.ultralytics_track import ultralytics_rates
from ..workload import steady_rate, whole_rate
from .inputs import Inputs, Work
from .live import STOP_SECONDS, ServerRun, served, served_over_rtsp


class MeasurementError(Exception):
    """A figure could not be measured."""


class Reading(NamedTuple):
    """A row's figure, what else is worth saying, and the conditions that were not met."""

    figure: float
    remark: str
    faults: list[str]


def _run_job(work: Work, device: str, rate_of: Callable, cap_gb: float | None) -> dict:
    if cap_gb and device != "cpu":
        from cupy.cuda import runtime

        # This process holds the rest of the card until it ends.
        runtime.malloc(max(0, runtime.memGetInfo()[0] - int(cap_gb * 1e9)))
    with tempfile.TemporaryDirectory() as out:
        figures, summary = whole_job(
            work.folder, Path(out), work.flags, work.frame_count, device, rate_of=rate_of
        )
    return figures | {
        "launch_to_exit_rate": work.frame_count / figures["total_seconds"],
        "stage_seconds": summary["stage_seconds"],
    }


def _warm_up_for(kind: str) -> str:
    """A brief job with the same models and input sizes."""
    kind = kind.removeprefix("live-")
    has_own = kind in ("models", "mixed", "embeddings", "index", "rtdetr")
    return f"warm-up-{kind}" if has_own else "warm-up"


def _figure(found: dict, name: str) -> float:
    if found[name] is None:
        raise MeasurementError(f"{name} has no value: the run was too short, or too slow")
    return found[name]


class Measurements:
    """Runs the jobs, servers and yardsticks. Each of those may raise MeasurementError.

    Attributes:
        details: All that each measurement found, or its error, by name.
    """

    def __init__(self, options: Namespace, scratch: Path) -> None:
        self.details: dict[str, dict] = {}
        self.inputs = Inputs(options, scratch)
        self._options, self._model = options, options.models / "yolov8n.onnx"

    def make_inputs(self, kinds: set[str]) -> None:
        """Side by side, and before anything is timed. A failure shows later, in its own rows."""
        started, kinds = time.perf_counter(), kinds | set(map(_warm_up_for, kinds))
        with ProcessPoolExecutor(len(kinds), multiprocessing.get_context("spawn")) as pool:
            for kind in kinds:
                pool.submit(self.inputs.work, kind)
        report("inputs", {"seconds": time.perf_counter() - started})

    def job_figure(self, kind: str, figure: str, job_flags: str) -> Reading:
        self._warm_up(kind, job_flags)
        return Reading(_figure(self._job(kind, job_flags), figure), "", [])

    def capped_memory(self, kind: str, job_flags: str) -> Reading:
        rate, found = self.job_figure(kind, "rate", job_flags).figure, self._job(kind, job_flags)
        others = {name: n for name, n in found["files_by_decoder"].items() if name != "nvdec"}
        faults = [f"{count} files decoded by {name}" for name, count in others.items()]
        return Reading(found["gpu_gb"], f"{rate:,.0f} frames/s", faults)

    def live_figure(self, kind: str, figure: str, job_flags: str) -> Reading:
        self._warm_up(kind, job_flags)
        found = self._once(f"{kind} {job_flags}".strip(), partial(self._serve, kind, job_flags))
        faults, (least, most) = found["faults"], found["min_and_max_share_processed"]
        remark = "p50 {p50_ms:.0f}, p99 {p99_ms:.0f}, worst {worst_ms:.0f} ms; "
        remark += "all ran after {seconds_until_all_ran:.0f} s, with {lost_before:,} frames lost"
        remark = remark.format_map({k: math.inf if v is None else v for k, v in found.items()})
        if kind == "overload":
            remark = f"each source got {least:.0%} to {most:.0%}; {remark}"
        elif found["dropped"]:
            faults = [f"{found['dropped']:,} dropped", *faults]
        else:
            remark = f"none dropped; {remark}"
        return Reading(_figure(found, figure), remark, faults)

    def nvdec_alone(self, codec: str) -> float:
        rates = partial(nvdec_rates, process_counts=self._options.nvdec_processes)
        return self._best_rate(f"NVDEC alone, {codec}", codec, rates)

    def one_decoder(self) -> float:
        return self._best_rate("one decoder", "h264", one_decoder_rates)

    def ultralytics(self, codec: str) -> float:
        counts, device = self._options.peer_processes, self._options.device
        rates = partial(ultralytics_rates, self._model, process_counts=counts, device=device)
        return self._best_rate(f"Ultralytics track, {codec}", codec, rates)

    def handwritten(self) -> float:
        rates = partial(_handwritten_rates, self._model, self._options.loop_processes)
        return self._best_rate("hand-written loop", "h264", rates)

    def reconfiguring_loop(self) -> float:
        def measure() -> dict:
            work = self.inputs.work("mixed")
            return {"rate": self._in_new_process(reconfiguring_rate, work.paths, work.frame_count)}

        return self._once("reconfiguring loop", measure)["rate"]

    def _warm_up(self, kind: str, job_flags: str) -> None:
        # Its failure need not be the row's: a server's flag, for one, may not suit a job.
        if not self._options.warm:
            with suppress(MeasurementError):
                self._job(_warm_up_for(kind), job_flags)

    def _job(self, kind: str, job_flags: str) -> dict:
        def measure() -> dict:
            work, options = self.inputs.work(kind), self._options
            if kind.endswith("models"):
                work.flags.extend(["--open-sources", options.streams])
            work.flags.extend(shlex.split(job_flags))
            # A split file's lines may come all at once, and a job may sort mixed files by cost.
            rate_of = whole_rate if kind in ("long", "mixed") else steady_rate
            cap_gb = options.cap_gb if kind.startswith("capped") else None
            return self._in_new_process(_run_job, work, options.device, rate_of, cap_gb)

        return self._once(f"{kind} job {job_flags}".strip(), measure)

    def _serve(self, kind: str, job_flags: str) -> dict:
        work, options = self.inputs.work(kind), self._options
        seconds = options.live_seconds / (4 if kind == "overload" else 1)
        flags = [*work.flags, *shlex.split(job_flags)]
        run = ServerRun(flags, options.device, seconds, options.timeout_seconds)
        isolated = partial(self._in_new_process, more_seconds=seconds + 2 * STOP_SECONDS)
        if kind == "live-rtsp":
            return isolated(served_over_rtsp, work.paths[0], len(work.paths), run)
        return isolated(served, work.paths, run)

    def _best_rate(self, name: str, kind: str, rates_of: Callable[[list[Path]], dict]) -> float:
        def measure() -> dict:
            rates = self._in_new_process(rates_of, self.inputs.work(kind).paths)
            if not any(rates.values()):
                raise RuntimeError("no frame was done in the time measured")
            return {"rate": max(rates.values()), "rates_by_processes": rates}

        return self._once(name, measure)["rate"]

    def _in_new_process(self, function: Callable, *arguments: object, more_seconds: float = 0):
        seconds = self._options.timeout_seconds + more_seconds
        return in_new_process(function, *arguments, timeout_seconds=seconds)

    def _once(self, name: str, measure: Callable[[], dict]) -> dict:
        """Failures are remembered too, so that no time-out is waited for twice."""
        if name not in self.details:
            started = time.perf_counter()
            try:
                found = measure()
            except Exception as error:
                traceback.print_exc()
                found = {"error": f"{type(error).__name__}: {error}".splitlines()[0]}
            # JSON has neither NaN nor infinity.
            found = {
                key: None if isinstance(value, float) and not math.isfinite(value) else value
                for key, value in found.items()
            }
            self.details[name] = found | {"seconds_to_measure": time.perf_counter() - started}
            report(name, self.details[name])
        if error := self.details[name].get("error"):
            raise MeasurementError(f"{name}: {error}")
        return self.details[name]


def _handwritten_rates(model: Path, process_counts: list[int], paths: list[Path]) -> dict:
    # Imported here, so that no other measurement's processes wait for PyTorch.
    from ..peers.handwritten import handwritten_rates

    return handwritten_rates(model, paths, process_counts)
