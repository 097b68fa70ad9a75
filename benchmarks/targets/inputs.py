"""The videos, models and graph for each kind of work, made once and kept at the same paths."""

import fcntl
import json
import math
import shutil
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..workload import encode, fill_folder, make_mixed_folder, repeat
from .many_models import make_models

EMBEDDER = "osnet_x0_25_msmt17"
# Longer files repeat a clip of this length, which is far quicker than encoding them.
CLIP_FRAMES = 300
SHORT_FRAMES = 60
MEDIUM_FRAMES = 600
WARM_UP_FRAMES = 16
CAMERA_FRAMES = 120
KEYFRAME_PHASES = range(0, 60, 6)
# A paced file has this much to spare for the start, so that it does not loop within the window.
START_SECONDS = 90
# Each new track is an event, so that every source writes clips without a pause.
CLIPS = """:zone { name = "all", points = { { 0, 0 }, { 1, 0 }, { 1, 1 }, { 0, 1 } } }
    stream:clips { after_seconds = 30 }"""


class Shape(NamedTuple):
    """So many videos of a format, and the frames of each."""

    format: str
    files: int
    frames: int


class Work(NamedTuple):
    """A folder of videos, the number of frames in all of them, and the flags for its graph."""

    folder: Path
    paths: list[Path]
    frame_count: int
    flags: list[object]


class Inputs:
    """Makes what a kind of work needs. Several processes may ask at once."""

    def __init__(self, options: Namespace, scratch: Path) -> None:
        scratch.mkdir(parents=True, exist_ok=True)
        self._options, self._scratch = options, scratch.absolute()
        files, streams, frames = options.files, options.streams, options.frames
        short, medium = min(frames, SHORT_FRAMES), min(frames, MEDIUM_FRAMES)
        paced = (options.live_seconds + START_SECONDS) * 30
        self.shapes = {
            "h264": Shape("h264", files, frames),
            "hevc": Shape("hevc", files, frames),
            "long": Shape("h264", 1, math.ceil(options.long_minutes * 60 * 30)),
            "short": Shape("h264", options.short_files, short),
            "mixed": Shape("mixed", options.mixed_files, short),
            "embeddings": Shape("h264", files, medium),
            "index": Shape("h264", files, frames),
            "rtdetr": Shape("h264", math.ceil(files / 3), medium),
            "models": Shape("h264", streams, medium),
            "capped": Shape("h264", files, medium),
            "capped-4k": Shape("4k", math.ceil(files / 2), min(frames, CLIP_FRAMES)),
            "warm-up": Shape("h264", 2, short),
            "warm-up-embeddings": Shape("h264", 2, short),
            "warm-up-index": Shape("h264", 2, short),
            "warm-up-rtdetr": Shape("h264", 2, short),
            "warm-up-mixed": Shape("mixed", min(24, options.mixed_files), min(frames, 4)),
            "warm-up-models": Shape("h264", streams, min(frames, WARM_UP_FRAMES)),
            "live-models": Shape("paced-h264", streams, paced),
            "live-h264": Shape("paced-h264", math.ceil(streams * 1.5), paced),
            # The capacity of `live-h264`, less the 5% that clips may cost.
            "live-clips": Shape("paced-h264", math.ceil(streams * 1.5 * 0.95), paced),
            "live-hevc": Shape("paced-hevc", math.ceil(streams * 2.5), paced),
            "live-rtsp": Shape("paced-h264", streams, CAMERA_FRAMES),
            "overload": Shape("paced-h264", streams, paced),
        }

    def work(self, kind: str) -> Work:
        format, files, frames = self.shapes[kind]
        if format == "mixed":
            make = partial(make_mixed_folder, self._options.footage, files=files, frames=frames)
        elif format.startswith("paced-"):
            make = partial(self._paced, format.removeprefix("paced-"), files, frames)
        else:
            longest = SHORT_FRAMES if format == "4k" else CLIP_FRAMES
            clip_frames = min(frames, longest, self._options.frames)
            times = math.ceil(frames / clip_frames)
            frames = times * clip_frames
            encoding = {"size": (3840, 2160), "b": "16M"} if format == "4k" else {"codec": format}
            clip = self._clip(format, clip_frames, **encoding)
            make = partial(fill_folder, files=files, make=partial(repeat, clip, times=times))
        folder = self._once(f"{format}-{files}x{frames}", make)
        return Work(folder, sorted(folder.iterdir()), files * frames, self._graph_flags(kind))

    def _graph_flags(self, kind: str) -> list[object]:
        models = self._options.models.absolute()
        detector = models / "yolov8n.onnx"
        if kind.endswith("models"):
            folder = self._once("models", partial(make_models, models))
            return ["--graph", shutil.copy(Path(__file__).with_name("many_models.lua"), folder)]
        kind = kind.removeprefix("warm-up-")
        if kind == "rtdetr":
            return ["--model", self._seeded("rt-detr"), "--track"]
        if kind not in ("embeddings", "index", "overload", "live-clips"):
            return ["--model", detector, *["--track"] * (kind != "long")]
        file, embedder = (json.dumps(str(path)) for path in (detector, models / f"{EMBEDDER}.onnx"))
        size = self._options.overload_size
        steps = {
            "live-clips": f"infer({file})",
            "index": f"infer({file})",
            "overload": f"infer(vi.model {{ file = {file}, size = {size} }})",
            "embeddings": f"""infer({file}):infer(vi.model {{
                file = {embedder}, task = "embed",
                mean = {{ 0.485, 0.456, 0.406 }}, std = {{ 0.229, 0.224, 0.225 }},
            }}, {{ write = false }})""",
        }
        script = self._scratch / f"{kind}.lua"
        outputs = CLIPS if kind == "live-clips" else ""
        if kind == "index":
            outputs = f":index({json.dumps(str(self._seeded('siglip')))})"
        script.write_text(f"function graph(stream) stream:{steps[kind]}:track(){outputs} end\n")
        return ["--graph", script]

    def _seeded(self, network: str) -> Path:
        # It imports PyTorch.
        from ..micro.engine import export

        folder = self._once(network, partial(export, network, self._options.footage))
        return folder / network / "model.onnx"

    def _paced(self, codec: str, files: int, frames: int, folder: Path) -> None:
        # As cameras do, it has no B-frames, so a frame needs no packet but its own.
        clip = self._clip(f"camera-{codec}", CAMERA_FRAMES, codec=codec, bf="0")
        times = math.ceil(frames / CAMERA_FRAMES)
        folder.mkdir()
        for index in range(files):
            lead = KEYFRAME_PHASES[index % len(KEYFRAME_PHASES)]
            make = partial(repeat, clip, times=times, lead_frames=lead)
            video = self._once(f"{clip.stem}x{times}+{lead}.mp4", make)
            (folder / f"{index:03}.mp4").hardlink_to(video)

    def _clip(self, name: str, frames: int, **encoding: object) -> Path:
        make = partial(encode, self._options.footage, frames=frames, **encoding)
        return self._once(f"{name}-{frames}.mp4", make)

    def _once(self, name: str, make: Callable[[Path], object]) -> Path:
        """A file or folder, which gets its name only when it is whole."""
        path, unfinished = self._scratch / name, self._scratch / f"unfinished-{name}"
        with (self._scratch / f".{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                shutil.rmtree(unfinished, ignore_errors=True)
                make(unfinished)
                unfinished.rename(path)
        return path
