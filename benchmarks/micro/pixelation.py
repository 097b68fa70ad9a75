"""How much of the true people `pixelate` covers, beside covering only the last run's boxes.

    python -m benchmarks.micro.pixelation MODEL VIDEO GROUND_TRUTH.txt [--every N]

The ground truth is in MOTChallenge's format. A head is the middle half of a box's top sixth.
"""

import argparse
import tempfile
from unittest import mock

import numpy as np

import videoinfer as vi
from videoinfer.overlay.painter import Painter


def coverage(frames: list[np.ndarray], truth: np.ndarray, size: tuple[int, int]) -> str:
    """`frames` has the covered boxes of each, in pixels."""
    shares, areas = [], []
    for number, boxes in enumerate(frames, 1):
        covered = np.zeros(size[::-1], bool)
        for x0, y0, x1, y1 in boxes.clip(0) / 2:
            # Mosaics lie on even pixels.
            covered[2 * int(y0) : 2 * int(np.ceil(y1)), 2 * int(x0) : 2 * int(np.ceil(x1))] = True
        areas.append(covered.mean())
        for x, y, w, h in truth[truth[:, 0] == number, 2:6]:
            parts = np.rint([[x, y, x + w, y + h], [x + w / 4, y, x + w * 3 / 4, y + h / 6]])
            shares.append([covered[b:d, a:c].mean() for a, b, c, d in parts.clip(0).astype(int)])
    people, heads = np.mean(np.array(shares) >= 0.95, axis=0)
    return f"{people:.1%} of people, {heads:.1%} of heads, {np.mean(areas):.1%} of the frame"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "video", "truth"):
        parser.add_argument(name)
    parser.add_argument("--every", type=int, default=1)
    given, regions, paint = parser.parse_args(), [], Painter.paint

    def watched(painter, picture, scene, size) -> np.ndarray:
        regions.append(np.reshape(scene.pixelated.boxes(["person"]), (-1, 4)))
        return paint(painter, picture, scene, size)

    with tempfile.TemporaryDirectory() as out, mock.patch.object(Painter, "paint", watched):
        options = {"model": given.model, "every": given.every, "pixelate": "person"}
        results = list(vi.run(given.video, video=out, **options))
    truth, size = np.loadtxt(given.truth, delimiter=","), (results[0].width, results[0].height)
    found = [result.objects.xyxy[result.objects.labels == "person"] for result in results]
    held = [found[frame // given.every] for frame in range(len(regions))]
    print("The last run's boxes:", coverage(held, truth, size))
    print("pixelate:", coverage([boxes * np.tile(size, 2) for boxes in regions], truth, size))


if __name__ == "__main__":
    main()
