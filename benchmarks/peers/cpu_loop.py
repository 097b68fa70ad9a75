"""The folder job on the CPU, beside a plain PyAV + OpenCV + ONNX Runtime loop.

Usage: python -m benchmarks.peers.cpu_loop yolov8n.onnx footage.mp4
"""

import argparse
import json
import statistics
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

import av
import cv2
import numpy as np
import onnxruntime

from videoinfer.cli import app

from ..workload import make_folder


def plain_loop(paths: list[Path], model: Path, out: Path) -> None:
    """What one would write by hand for 16:9 video, with each library's default threading."""
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    out.mkdir()
    for path in paths:
        with av.open(path) as container, (out / f"{path.name}.jsonl").open("w") as file:
            container.streams.video[0].thread_type = "AUTO"
            for index, frame in enumerate(container.decode(video=0)):
                image = cv2.resize(frame.to_ndarray(format="rgb24"), (640, 360))
                image = cv2.copyMakeBorder(
                    image, 12, 12, 0, 0, cv2.BORDER_CONSTANT, value=(114,) * 3
                )
                [[output]] = session.run(None, {"images": cv2.dnn.blobFromImage(image, 1 / 255)})
                rows = output[:, output[4:].max(axis=0) > 0.25].T
                boxes = np.hstack([rows[:, :2] - rows[:, 2:4] / 2 - (0, 12), rows[:, 2:4]]) * 3
                scores, classes = rows[:, 4:].max(axis=1), rows[:, 4:].argmax(axis=1)
                objects = [
                    {
                        "box": boxes[i].tolist(),
                        "score": float(scores[i]),
                        "class_id": int(classes[i]),
                    }
                    for i in cv2.dnn.NMSBoxesBatched(boxes, scores, classes, 0.25, 0.45)
                ]
                print(json.dumps({"frame": index, "objects": objects}), file=file)


def our_job(paths: list[Path], model: Path, out: Path) -> None:
    """The command, in this process, since the loop does not pay for its imports either."""
    flags = "--model", model, "--out", out, "--device", "cpu"
    with redirect_stdout(None):
        app(["run", *map(str, (*paths, *flags))], standalone_mode=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="YOLOv8n with free height and width")
    parser.add_argument("footage", type=Path)
    parser.add_argument("--files", type=int, default=4)
    parser.add_argument("--frames", type=int, default=100)
    options = parser.parse_args()

    rates = {plain_loop: [], our_job: []}
    with tempfile.TemporaryDirectory() as scratch:
        paths = make_folder(options.footage, Path(scratch, "videos"), options.files, options.frames)
        for attempt in range(3):
            for run, measured in rates.items():
                out, started = Path(scratch, f"{run.__name__}{attempt}"), time.perf_counter()
                run(paths, options.model, out)
                seconds = time.perf_counter() - started
                lines = sum(path.read_bytes().count(b"\n") for path in out.glob("*.jsonl"))
                measured.append(lines / seconds)
    for run, measured in rates.items():
        print(
            f"{run.__name__}: {statistics.median(measured):.1f} frames/s of {np.round(measured, 1)}"
        )


if __name__ == "__main__":
    main()
