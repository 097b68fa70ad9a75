"""Finds the source files that every frame passes, by counting calls in two runs of a job."""

import sys
import threading
from collections import Counter
from pathlib import Path

import videoinfer
from tests.support import clips, jobs

PACKAGE = Path(videoinfer.__file__).parent


def _run(arguments):
    assert jobs.command("run", *arguments).exit_code == 0


def _calls(arguments):
    counts = Counter()

    def count(frame, event, argument):
        if event == "call":
            counts[frame.f_code] += 1

    threading.setprofile(count)
    sys.setprofile(count)
    try:
        _run(arguments)
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    return counts


def frame_path(folder, *flags, frames=96):
    """By file, the functions that are called at least once more for every 16 further frames."""
    runs = []
    for number, length in enumerate([8, 32, 32 + frames]):
        clip = clips.Clip(frames=length).write(folder / f"{number}.mp4")
        arguments = [clip, "--out", folder / f"out{number}", "--track", *flags]
        # The first only imports and compiles, which takes many times as long under a profiler.
        runs.append(_calls(arguments) if number else _run(arguments))
    path = {}
    for code, more in (runs[2] - runs[1]).items():
        if more >= frames // 16 - 1 and (file := Path(code.co_filename)).is_relative_to(PACKAGE):
            path.setdefault(file.relative_to(PACKAGE).as_posix(), []).append(code.co_qualname)
    return dict(sorted(path.items()))
