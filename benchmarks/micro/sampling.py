"""How much decoding `fps` and `keyframes` save. No model runs.

Usage: python -m benchmarks.micro.sampling footage.mp4
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import videoinfer as vi

from ..workload import ENCODERS, encode, repeat

CLIP_FRAMES = 240
CHOICES = {
    "every=30": {"every": 30},
    "fps=5": {"fps": 5},
    "fps=1": {"fps": 1},
    "keyframes": {"keyframes": True},
}


def seconds_to_read(video: Path, device: str, choice: dict) -> float:
    started = time.perf_counter()
    for _ in vi.run(video, model=None, images=True, device=device, **choice):
        pass
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("footage", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--clips", type=int, default=5, help=f"of {CLIP_FRAMES} frames each")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        for codec in ENCODERS:
            clip = encode(options.footage, Path(scratch, f"{codec}.mp4"), CLIP_FRAMES, codec)
            video = repeat(clip, Path(scratch, f"long-{codec}.mp4"), options.clips)
            for name, choice in CHOICES.items():
                runs = [seconds_to_read(video, options.device, choice) for _ in range(3)]
                rate = options.clips * CLIP_FRAMES / statistics.median(runs)
                print(f"{codec}, {name}: {rate:,.0f} frames of video a second", flush=True)


if __name__ == "__main__":
    main()
