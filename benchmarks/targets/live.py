"""`videoinfer serve`, watched through its metrics from when every source has given a result."""

import json
import math
import re
import sys
import tempfile
import time
import urllib.request
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import psutil

from ..command import gpu_bytes_used, kill_tree, load_now, mean_load, ram_bytes_used
from .cameras import cameras
from .consumers import broker, open_page

SCRAPE_SECONDS = 5
STOP_SECONDS = 30
# How far the counts at a window's ends may lag, as frames are in flight or not yet reported.
COUNT_LAG_SECONDS = 1.5
OUTCOMES = "processed", "skipped", "dropped", "failed"
_SAMPLE = re.compile(r"^videoinfer_(\w+)\{(.*)\} (\S+)$", re.MULTILINE)


class ServerRun(NamedTuple):
    """How to run a server, and for how long."""

    flags: list[object]
    device: str
    seconds: float
    timeout_seconds: float


class Scrape(NamedTuple):
    """The metrics at one time: frames by outcome and source, and by the bound of their delay."""

    at: float
    frames: dict[str, Counter[str]]
    within: Counter[float]
    totals: Counter[str]


def _get(port: int, path: str) -> bytes:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/{path}", timeout=60) as response:
        return response.read()


def _scrape(port: int) -> Scrape:
    asked, text = time.monotonic(), _get(port, "metrics").decode()
    scrape = Scrape((asked + time.monotonic()) / 2, defaultdict(Counter), Counter(), Counter())
    for name, pairs, value in _SAMPLE.findall(text):
        labels = dict(re.findall(r'(\w+)="([^"]*)"', pairs))
        scrape.totals[name] += float(value)
        if name == "source_frames_total":
            scrape.frames[labels["outcome"]][labels["source"]] += int(float(value))
        elif name == "source_latency_seconds_bucket":
            scrape.within[float(labels["le"])] += int(float(value))
    return scrape


@contextmanager
def _serving(sources: list, out: Path, run: ServerRun) -> Iterator[tuple[psutil.Popen, int]]:
    flags = ["--out", out, "--port", 0, "--device", run.device, *run.flags]
    flags += ["--require-zero-copy"] * (run.device != "cpu")
    command, log = [sys.executable, "-m", "videoinfer", "serve", *sources, *flags], out / "log"
    with log.open("w") as stderr:
        server = psutil.Popen(list(map(str, command)), stderr=stderr)
    try:
        while not (found := re.search(r"Serving on http://[\d.]+:(\d+)", log.read_text())):
            if server.poll() is not None:
                raise RuntimeError(f"the server ended with status {server.returncode}")
            time.sleep(0.1)
        yield server, int(found[1])
    finally:
        with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
            server.terminate()
            server.wait(STOP_SECONDS)
        kill_tree(server)
        print(*log.read_text().splitlines()[-20:], sep="\n", file=sys.stderr)


def _wait_for_all(port: int, count: int, deadline: float) -> None:
    while True:
        sources = json.loads(_get(port, "sources"))
        waiting = {name: own for name, own in sources.items() if not own["processed"]}
        if len(sources) == count and not waiting:
            return
        has_ended = any(own["state"] in ("ended", "held") for own in waiting.values())
        if has_ended or time.monotonic() > deadline:
            running, messages = (
                len(sources) - len(waiting),
                {o.get("message") for o in waiting.values()},
            )
            raise RuntimeError(f"only {running} of {count} sources gave a result: {messages}")
        time.sleep(0.25)


def _window(scrapes: list[Scrape]) -> dict:
    first, last = scrapes[0], scrapes[-1]
    seconds, totals = last.at - first.at, last.totals - first.totals
    frames = {outcome: last.frames[outcome] - first.frames[outcome] for outcome in OUTCOMES}
    due = {name: sum(own[name] for own in frames.values()) for name in last.frames["processed"]}
    rates = [count / seconds for count in due.values()]
    shares = [frames["processed"][name] / (count or 1) for name, count in due.items()]
    within = last.within - first.within
    if not within:
        raise RuntimeError("no frame was processed within the window")

    def bound_ms(share: float) -> float:
        return 1000 * min(b for b, count in within.items() if count >= share * within[math.inf])

    return {outcome: counts.total() for outcome, counts in frames.items()} | {
        "seconds": seconds,
        "rate": frames["processed"].total() / seconds,
        "percent_processed": 100 * frames["processed"].total() / sum(due.values()),
        "p50_ms": bound_ms(0.5),
        "p99_ms": bound_ms(0.99),
        "worst_ms": bound_ms(1),
        "mean_ms": 1000 * totals["source_latency_seconds_sum"] / within[math.inf],
        "min_and_max_source_rate": [min(rates), max(rates)],
        "min_and_max_share_processed": [min(shares), max(shares)],
        "images_per_batch": totals["model_images_total"] / (totals["model_batches_total"] or 1),
        "reconnects": totals["source_reconnects_total"],
        "lost_before": first.frames["dropped"].total() + first.frames["failed"].total(),
        "dropped_by_scrape": [
            (after.frames["dropped"] - before.frames["dropped"]).total()
            for before, after in pairwise(scrapes)
        ],
        "over_100_ms_by_scrape": [
            after - before
            for before, after in pairwise(s.within[math.inf] - s.within[0.1] for s in scrapes)
        ],
    }


def _observe(server: psutil.Popen, port: int, run: ServerRun, idle_bytes: int) -> dict:
    on_gpu, scrapes, loads, memory = run.device != "cpu", [_scrape(port)], [], []
    load_now(on_gpu=on_gpu)
    for second in range(1, math.ceil(run.seconds) + 1):
        time.sleep(max(0, scrapes[0].at + second - time.monotonic()))
        loads.append(load_now(on_gpu=on_gpu))
        if second % SCRAPE_SECONDS == 0 or second >= run.seconds:
            scrapes.append(_scrape(port))
            memory.append((ram_bytes_used(server), gpu_bytes_used() - idle_bytes if on_gpu else 0))
    figures = _window(scrapes) | mean_load(loads)
    for name, used in zip(["ram_gb", "gpu_gb"], zip(*memory, strict=True), strict=True):
        figures[f"first_and_peak_{name}"] = [used[0] / 1e9, max(used) / 1e9]
    return figures


def _check(figures: dict, out: Path) -> dict:
    """Adds what the stopped server has left, and `faults`: all that went wrong but drops."""
    faults = [f"{figures[key]:,g} {key}" for key in ("failed", "reconnects") if figures[key]]
    slowest, fastest = figures["min_and_max_source_rate"]
    if max(30 - slowest, fastest - 30) > 30 * COUNT_LAG_SECONDS / figures["seconds"]:
        faults.append(f"sources ran at {slowest:.1f} to {fastest:.1f} frames/s")
    if not (out / "summary.json").exists():
        return figures | {"faults": [*faults, "the server left no summary"]}
    summary = json.loads((out / "summary.json").read_bytes())
    written = sum(path.read_bytes().count(b"\n") for path in out.rglob("*.jsonl"))
    if written != (processed := sum(own["processed"] for own in summary["sources"].values())):
        faults.append(f"{written:,} lines for {processed:,} frames")
    clips = [
        own["sinks"]["clips"]
        for own in summary["sources"].values()
        if "clips" in own.get("sinks", {})
    ]
    if idle := sum(not own["clips"] or bool(own["missed"]) for own in clips):
        faults.append(f"{idle} sources wrote no clip, or missed one")
    workers = summary.get("workers", {})
    if workers.get("deaths"):
        faults.append(f"{workers['deaths']} workers died")
    # The histogram's last bucket has no bound, and the worst since launch is one for all.
    delays = [own.get("latency_seconds") or {} for own in summary["sources"].values()]
    worst_ms = 1000 * max(own.get("max", math.inf) for own in delays)
    return figures | {
        **{name: min(figures[name], worst_ms) for name in ("p50_ms", "p99_ms", "worst_ms")},
        "lines_written": written,
        "clips_gb": sum(path.stat().st_size for path in out.glob("*.clips/*")) / 1e9,
        "workers": workers.get("count", 0),
        "gpu": summary["device"]["description"],
        "limited_by": summary.get("limited_by"),
        "faults": faults,
    }


def served(sources: list, run: ServerRun, *, with_page: bool = False) -> dict:
    """The figures of one server with these files or URLs."""
    idle_bytes = 0 if run.device == "cpu" else gpu_bytes_used()
    with tempfile.TemporaryDirectory() as out:
        launched = time.monotonic()
        with _serving(sources, Path(out), run) as (server, port), ExitStack() as stack:
            figures = {"seconds_until_serving": time.monotonic() - launched}
            page = stack.enter_context(open_page(port)) if with_page else ()
            _wait_for_all(port, len(sources), launched + run.timeout_seconds)
            figures["seconds_until_all_ran"] = time.monotonic() - launched
            figures |= _observe(server, port, run, idle_bytes)
            if page:
                figures["page_pictures"], figures["page_errors"] = (own.value for own in page)
        return _check(figures, Path(out))


def served_over_rtsp(video: Path, count: int, run: ServerRun) -> dict:
    """The same for cameras, with the page open and every record published."""
    with cameras(video, count) as urls, broker() as (url, messages):
        run = run._replace(flags=[*run.flags, "--publish", url])
        figures = served(urls, run, with_page=True) | {"messages_received": messages.value}
    # Frames that are in flight at the stop may be published and not written.
    if messages.value < (lines := figures.get("lines_written", 0)):
        figures["faults"].append(f"{messages.value:,} messages for {lines:,} lines")
    if figures["page_errors"] or not figures["page_pictures"]:
        text = "the page got {page_pictures} pictures and {page_errors} errors"
        figures["faults"].append(text.format_map(figures))
    return figures
