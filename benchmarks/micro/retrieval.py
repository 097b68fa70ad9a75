"""How often the first hit of a search is right, by words and by a person's picture.

    python -m benchmarks.micro.retrieval MODELS FOOTAGE TRUTH [--scratch DIR] [--job-flags=FLAGS]

MODELS has yolov8n.onnx and osnet_x0_25_msmt17.onnx, FOOTAGE the three clips of
retrieval_queries.yaml, and TRUTH is MOTChallenge's ground truth of PETS09-S2L1, the walkers.
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import av
import msgspec
import numpy as np
import yaml

import videoinfer as vi
from tests.support.reference import iou

from ..command import report

LABELS = yaml.safe_load(Path(__file__).with_name("retrieval_queries.yaml").read_bytes())
PIECE_FRAMES, QUERY_EVERY = 50, 10
# The ground truth gives a new id to someone who leaves and comes back. Model-labelled.
RETURNS = {1: 19, 14: 15}
PEOPLE_GRAPH = """
local osnet = vi.model { file = [[%s]], task = "embed",
  mean = { 0.485, 0.456, 0.406 }, std = { 0.229, 0.224, 0.225 } }

function graph(stream)
  stream:infer([[%s]]):where { label = "person" }:track():index(osnet)
end
"""


def read_truth(path: Path) -> np.ndarray:
    """Rows of frame (from 0), person, and corners."""
    rows = np.loadtxt(path, delimiter=",")[:, :6] - [1, 0, 0, 0, 0, 0]
    rows[:, 4:] += rows[:, 2:4]
    return rows


def person_at(truth: np.ndarray, frame: int, box) -> int | None:
    rows = truth[truth[:, 0] == frame]
    share, person = max(((iou(box, row[2:]), int(row[1])) for row in rows), default=(0, 0))
    return person if share > 0.3 else None


def people_of_tracks(results: Path, truth: np.ndarray, first_frame: int = 0) -> dict:
    """Who each track of one source is most often. None if that is nobody."""
    votes = defaultdict(Counter)
    for record in map(json.loads, results.read_bytes().splitlines()):
        for own in record["objects"]:
            person = person_at(truth, first_frame + record["frame"], own["box"])
            votes[own.get("track_id")][person] += 1
    return {track_id: counts.most_common(1)[0][0] for track_id, counts in votes.items()}


def is_thing(name: str, hit: dict, people: dict) -> bool:
    thing, frame, box = LABELS["things"][name], hit["frame"], hit["box"]
    if not hit["source"].startswith(thing["source"]):
        return False
    if "people" in thing:
        return people.get(hit["track_id"]) in thing["people"]
    if inside := thing.get("inside"):
        return bool(np.all(np.subtract(box, inside) * [1, 1, -1, -1] >= 0))
    frames, *corners = np.transpose(thing["path"])
    own = [np.interp(frame, frames, corner) for corner in corners]
    return frames[0] <= frame <= frames[-1] and iou(box, own) > 0.4


def videoinfer(*arguments: object) -> bytes:
    command = [sys.executable, "-m", "videoinfer", *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout


def by_words(out: Path, truth: np.ndarray, held_back: bool) -> None:
    """The first set tests the command. The rest use one `Searcher`, which loads the model once."""
    people = people_of_tracks(next(out.glob("walkers*.jsonl")), truth)

    def by_command(text: str) -> list[dict]:
        return [*map(json.loads, videoinfer("search", out, text, "--json").splitlines())]

    def in_python(text: str) -> list[dict]:
        return msgspec.to_builtins(searcher.search(text))

    with vi.Searcher(out) as searcher:
        for place, (name, queries) in enumerate(LABELS["sets"].items()):
            if name.startswith("held back") and not held_back:
                continue
            misses, marks = {}, []
            for text, things in queries.items():
                hits = in_python(text) if place else by_command(text)
                right = [any(is_thing(own, hit, people) for own in things) for hit in hits]
                marks += right
                if right[:1] != [True] * bool(things):
                    shown = "{source} {label} {track_id} {score:.2f}"
                    misses[text] = shown.format(**hits[0]) if hits else "nothing"
            figures = {"right": len(queries) - len(misses), "of": len(queries), "misses": misses}
            report(name, figures | {"hits": len(marks), "right_hits": sum(marks)})


def cut(video: Path, folder: Path) -> list[np.ndarray]:
    """Cut the video into pieces that are named by their first frame. Gives all of its frames."""
    with av.open(video) as file:
        rate = file.streams.video[0].average_rate
        frames = [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]
    if not folder.exists():
        folder.mkdir(parents=True)
        for first in range(0, len(frames), PIECE_FRAMES):
            with av.open(folder / f"{first:03}.mp4", "w") as piece:
                stream = piece.add_stream("libx264", rate, {"crf": "16", "preset": "ultrafast"})
                stream.height, stream.width = frames[0].shape[:2]
                for rgb in frames[first : first + PIECE_FRAMES]:
                    piece.mux(stream.encode(av.VideoFrame.from_ndarray(rgb)))
                piece.mux(stream.encode())
    return frames


def by_picture(out: Path, frames: list[np.ndarray], truth: np.ndarray) -> None:
    """Every person on every tenth frame is a query, hidden or not. Its own track does not count."""
    people = {
        (path.stem, track_id): person
        for path in out.glob("*.jsonl")
        for track_id, person in people_of_tracks(path, truth, int(path.name[:3])).items()
    }
    outcomes, with_returns = defaultdict(list), []
    rows = truth[(truth[:, 0] % QUERY_EVERY == QUERY_EVERY // 2) & (truth[:, 0] < len(frames))]
    with vi.Searcher(out) as searcher:
        for frame, person, x0, y0, x1, y1 in rows.round().clip(0).astype(int).tolist():
            own = f"{frame - frame % PIECE_FRAMES:03}.mp4", person
            hits = searcher.search(like=frames[frame][y0:y1, x0:x1])
            found = [(hit.source, people[hit.source, hit.track_id]) for hit in hits]
            first = next(pair[1] for pair in found if pair != own)
            outcomes[person].append(first == person)
            with_returns.append(RETURNS.get(first, first) == RETURNS.get(person, person))
        marks = [mark for own in outcomes.values() for mark in own]
        figures = {"right": np.mean(marks), "of": len(marks), "with_returns": np.mean(with_returns)}
        report("by picture", figures | {"people": {k: np.mean(v) for k, v in outcomes.items()}})
        report("appearances", appearances(searcher, people))


def appearances(searcher: vi.Searcher, people: dict) -> Counter:
    """Over all people's tracks: the right and the wrong links, and how many right ones exist."""
    entries = [searcher.entry(*track) for track in people if track[1] is not None]
    same = {hit.id: people[hit.source, hit.track_id] for hit in entries if hit}
    same = {id: RETURNS.get(person, person) for id, person in same.items()}
    counts = Counter(right=0, wrong=0)
    for id, person in same.items():
        if person:
            others = [hit.id for hit in searcher.appearances(id) if hit.id != id]
            counts.update("right" if same[other] == person else "wrong" for other in others)
            counts["possible"] += list(same.values()).count(person) - 1
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("models", "footage", "truth"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--scratch", type=Path, help="keeps the indexes for later commands")
    parser.add_argument("--job-flags", help="in place of YOLOv8n, such as '--fps 3' for DETR")
    parser.add_argument("--only", choices=["words", "picture"])
    parser.add_argument("--held-back", action="store_true", help="never while tuning")
    given = parser.parse_args()
    truth, models = read_truth(given.truth), given.models.absolute()
    detector = models / "yolov8n.onnx"
    with tempfile.TemporaryDirectory() as temporary:
        scratch = given.scratch or Path(temporary)
        if given.only != "picture":
            flags = (
                ["--model", detector] if given.job_flags is None else shlex.split(given.job_flags)
            )
            videos, out = sorted(given.footage.glob("*.mp4")), scratch / "footage"
            videoinfer("run", *videos, "--index", "--out", out, *flags)
            by_words(out, truth, given.held_back)
        if given.only != "words":
            frames = cut(next(given.footage.glob("walkers*.mp4")), pieces := scratch / "pieces")
            graph, out = scratch / "people.lua", scratch / "people"
            graph.write_text(PEOPLE_GRAPH % (models / "osnet_x0_25_msmt17.onnx", detector))
            videoinfer("run", pieces, "--graph", graph, "--out", out)
            by_picture(out, frames, truth)


if __name__ == "__main__":
    main()
