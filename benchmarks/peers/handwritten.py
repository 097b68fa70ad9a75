"""What one would write by hand with PyNvVideoCodec and PyTorch, for YOLOv8n on 1080p files.

Each thread decodes a file into batches, takes its turn at one CUDA graph, then tracks and writes.
While it waits, the other threads keep the decoders full. The network is Ultralytics' module. The
tracker is videoinfer's, as one in plain Python would be the loop's limit.
"""

import ctypes
import tempfile
import threading
from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice, pairwise
from pathlib import Path

import msgspec
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import batched_nms

from videoinfer import Tracker

from .endless import Work, rates_by_processes
from .nvdec import STREAMS, Decoder
from .ultralytics_track import CONFIDENCE, NMS_IOU, load_yolov8n

BATCH, CLASSES, FPS = 32, 80, 30
WIDTH, HEIGHT = 1920, 1080
# 1080p shrinks to 640x360, and a border above and below makes that 640x384.
SHRINK, BORDER = 3, 12
NV12_BATCH = BATCH, HEIGHT * 3 // 2, WIDTH


def letterbox(nv12: Tensor, dtype: torch.dtype) -> Tensor:
    """RGB from 0 to 1, from limited-range BT.709. Shrinking first leaves less to convert."""
    shrunk = partial(
        functional.interpolate, size=(HEIGHT // SHRINK, WIDTH // SHRINK), mode="bilinear"
    )
    chroma = nv12[:, HEIGHT:].unflatten(2, (WIDTH // 2, 2)).permute(0, 3, 1, 2)
    chroma = chroma.to(dtype, memory_format=torch.contiguous_format)
    y = (shrunk(nv12[:, None, :HEIGHT].to(dtype))[:, 0] - 16) / 219
    u, v = ((shrunk(chroma) - 128) / 224).unbind(1)
    rgb = torch.stack([y + 1.5748 * v, y - 0.1873 * u - 0.4681 * v, y + 1.8556 * u], dim=1)
    padded = functional.pad(rgb.clamp_(0, 1), (0, 0, BORDER, BORDER), value=114 / 255)
    return padded.contiguous(memory_format=torch.channels_last)


def candidates(network: torch.nn.Module, nv12: Tensor) -> Tensor:
    """For each frame and anchor: xyxy in the network's pixels, best score and its class."""
    output, _ = network(letterbox(nv12, next(network.parameters()).dtype))
    centre, half_size = output[:, :2].float(), output[:, 2:4].float() / 2
    score, class_id = output[:, 4:].max(dim=1, keepdim=True)
    columns = centre - half_size, centre + half_size, score.float(), class_id.float()
    return torch.cat(columns, dim=1).transpose(1, 2)


def detections(rows: Tensor) -> list[np.ndarray]:
    """Each frame's rows that are left by one NMS over the whole batch, in the frame's pixels."""
    frame_count = len(rows)
    frames, anchors = (rows[..., 4] > CONFIDENCE).nonzero(as_tuple=True)
    rows = torch.cat([rows[frames, anchors], frames[:, None].float()], dim=1)
    groups = frames * CLASSES + rows[:, 5].long()
    kept = rows[batched_nms(rows[:, :4], rows[:, 4], groups, NMS_IOU)].cpu().numpy()
    kept = kept[np.argsort(kept[:, 6], kind="stable")].astype(float)
    kept[:, :4] = ((kept[:, :4] - [0, BORDER] * 2) * SHRINK).clip(0, [WIDTH, HEIGHT] * 2).round(1)
    kept[:, 4] = kept[:, 4].round(4)
    ends = np.searchsorted(kept[:, 6], range(frame_count + 1))
    return [kept[start:end, :6] for start, end in pairwise(ends)]


def tracked_line(tracker: Tracker, frame: int, rows: np.ndarray) -> bytes:
    ids = tracker.update(rows[:, :4], rows[:, 4], rows[:, 5])
    objects = [
        {"box": row[:4], "score": row[4], "class_id": int(row[5]), "track_id": track_id}
        for row, track_id in zip(rows.tolist(), ids.tolist(), strict=True)
    ]
    return msgspec.json.encode({"frame": frame, "time": frame / FPS, "objects": objects}) + b"\n"


class CapturedDetector:
    """`candidates` in fp16 as one CUDA graph, which any thread may call from its own stream."""

    def __init__(self, file: Path) -> None:
        torch.backends.cudnn.benchmark = True
        # The graph reads the weights, but does not keep them alive.
        self._network = load_yolov8n(file).model.cuda().half().to(memory_format=torch.channels_last)
        self._input = torch.zeros(NV12_BATCH, dtype=torch.uint8, device="cuda")
        self._stream, self._graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        self._lock = threading.Lock()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            for _ in range(3):
                candidates(self._network, self._input)
        with torch.cuda.graph(self._graph, stream=self._stream):
            self._output = candidates(self._network, self._input)

    def __call__(self, nv12: Tensor) -> Tensor:
        own_stream, rows = torch.cuda.current_stream(), torch.empty_like(self._output)
        # Blocking, so that waiting threads do not spin on the cores.
        done = torch.cuda.Event(blocking=True)
        with self._lock, torch.cuda.stream(self._stream):
            self._stream.wait_stream(own_stream)
            self._input.copy_(nv12)
            self._graph.replay()
            rows.copy_(self._output)
            done.record()
        done.synchronize()
        return rows


def _decoder_on(stream: torch.cuda.Stream, example: Path) -> Decoder:
    """Sharing a stream with our copies keeps it from writing over a frame that is being read."""
    context, handle = ctypes.c_void_p(), ctypes.c_void_p(stream.cuda_stream)
    if status := ctypes.CDLL("libcuda.so.1").cuStreamGetCtx(handle, ctypes.byref(context)):
        raise RuntimeError(f"cuStreamGetCtx failed with status {status}")
    return Decoder(example, cudacontext=context.value, cudastream=stream.cuda_stream)


def _prepare(file: Path, paths: list[Path], out: Path) -> Work:
    # Before the threads, which would race to import it.
    import PyNvVideoCodec  # noqa: F401

    detector = CapturedDetector(file)
    # The first tracker loads the compiled routine.
    Tracker()

    def process_files(thread: int) -> Iterator[int]:
        stream = torch.cuda.Stream()
        torch.cuda.set_stream(stream)
        batch = torch.zeros(NV12_BATCH, dtype=torch.uint8, device="cuda")
        stream.synchronize()
        decoder, slots, views = _decoder_on(stream, paths[0]), batch.unbind(), {}

        def fill_batch(frames: Iterator) -> int:
            filled = 0
            for filled, frame in enumerate(islice(frames, BATCH), 1):
                # The decoder reuses a few buffers, and wrapping one costs more than the copy.
                address = frame.GetPtrToPlane(0)
                if address not in views:
                    views[address] = torch.from_dlpack(frame).view(NV12_BATCH[1:])
                slots[filled - 1].copy_(views[address])
            return filled

        for path in cycle(paths):
            frames, tracker, done = decoder.frames(path), Tracker(fps=FPS), 0
            with (out / f"{thread}.jsonl").open("wb") as results:
                while filled := fill_batch(frames):
                    found = enumerate(detections(detector(batch)[:filled]), done)
                    results.write(b"".join(tracked_line(tracker, *pair) for pair in found))
                    done += filled
                    yield filled

    return process_files


def handwritten_rates(file: Path, paths: list[Path], process_counts: list[int]) -> dict[int, float]:
    with tempfile.TemporaryDirectory() as out:
        prepare = partial(_prepare, file, paths, Path(out))
        return rates_by_processes(prepare, process_counts, STREAMS, seconds=8)
