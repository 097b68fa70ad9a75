"""Scores the tracker on MOTChallenge 2015 sequences."""

from pathlib import Path

import motmetrics
import numpy as np

from videoinfer.analytics.tracker import Tracker

# Names, with their frames a second. motmetrics ships the ground truth of the first two.
TUD = {"TUD-Campus": 25, "TUD-Stadtmitte": 25}
PETS = {"PETS09-S2L1": 7}


def _read(path: Path):
    """Frame numbers, ids, xyxy and scores."""
    table = np.loadtxt(path, delimiter=",")
    xyxy = np.hstack([table[:, 2:4], table[:, 2:4] + table[:, 4:6]])
    return table[:, 0].astype(int), table[:, 1].astype(int), xyxy, table[:, 6]


def _distances(a, b):
    """1 - IoU, or NaN below an IoU of 0.5. motmetrics' own iou_matrix fails on NumPy 2."""
    a, b = a[:, None], b[None]
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    shared = sides.clip(0).prod(-1)
    areas = (a[..., 2:] - a[..., :2]).prod(-1) + (b[..., 2:] - b[..., :2]).prod(-1)
    iou = shared / (areas - shared)
    return np.where(iou >= 0.5, 1 - iou, np.nan)


def score(folder: Path, sequences: dict[str, int], every: int = 1, **options) -> dict[str, float]:
    """The sequences combined, on every Nth frame, counting the rows that got an id."""
    accumulators = []
    for name, fps in sequences.items():
        frames, _, xyxy, scores = _read(folder / f"{name}.det.txt")
        truth = Path(motmetrics.__file__).parent / "data" / name / "gt.txt"
        if name not in TUD:
            truth = folder / f"{name}.gt.txt"
        true_frames, true_ids, true_xyxy, _ = _read(truth)
        tracker, accumulator = Tracker(fps / every, **options), motmetrics.MOTAccumulator(True)
        for frame in range(1, true_frames.max() + 1, every):
            boxes, present = xyxy[frames == frame], true_frames == frame
            ids = tracker.update(boxes, scores[frames == frame])
            distances = _distances(true_xyxy[present], boxes[ids >= 0])
            accumulator.update(true_ids[present], ids[ids >= 0], distances)
        accumulators.append(accumulator)
    overall = (
        motmetrics.metrics.create()
        .compute_many(accumulators, ["mota", "idf1", "num_switches"], generate_overall=True)
        .loc["OVERALL"]
    )
    return {
        "MOTA": 100 * float(overall.mota),
        "IDF1": 100 * float(overall.idf1),
        "switches": int(overall.num_switches),
    }
