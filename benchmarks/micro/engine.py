"""The torch engine alone, beside the same network in fp16, channels-last PyTorch in one CUDA graph.

Needs an NVIDIA GPU, timm, transformers and ultralytics. Each export stays in SCRATCH/NAME, as
model.onnx with its settings, where `videoinfer run --model` can take it.
"""

import argparse
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager
from multiprocessing import get_context
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import torch

from .networks import NETWORKS, calibrated

_EXPORT_THREADS = 3
_ROUNDS, _BATCHES = 5, 8
# Rounding to fp16 alone comes to a few thousandths in these networks.
_MAX_ERROR = 0.03

Runner = tuple[Callable[[], object], list[np.ndarray]]


def frames_of(footage: Path, side: int) -> torch.Tensor:
    """Two frames, two seconds or so apart, as RGB from 0 to 1."""
    video = cv2.VideoCapture(str(footage))
    frames = [video.read()[1] for _ in range(51)][::50]
    if frames[-1] is None:
        raise SystemExit(f"{footage} is not a video of over 50 frames")
    return torch.from_numpy(cv2.dnn.blobFromImages(frames, 1 / 255, (side, side), swapRB=True))


def export(name: str, footage: Path, scratch: Path, dynamo: bool = False) -> Path:
    """Write the network, its weights and ONNX Runtime's answers, unless they are there."""
    folder = scratch / name
    if not (folder / "reference.npz").exists():
        warnings.simplefilter("ignore")
        torch.set_num_threads(_EXPORT_THREADS)
        folder.mkdir(parents=True, exist_ok=True)
        images = frames_of(footage, NETWORKS[name].side)
        model = calibrated(name, images)
        torch.save(model.state_dict(), folder / "weights.pt")
        NETWORKS[name].export(model, images, folder / "model.onnx", dynamo)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = _EXPORT_THREADS
        session = onnxruntime.InferenceSession(folder / "model.onnx", options)
        outputs = session.run(None, {session.get_inputs()[0].name: images.numpy()})
        np.savez(folder / "reference.npz", images.numpy(), *outputs)
    return folder / "model.onnx"


def engine_runner(folder: Path, images: np.ndarray) -> Runner:
    """A call that runs some batches and waits, and the outputs."""
    from videoinfer.devices import open_device
    from videoinfer.engines import create_engine
    from videoinfer.engines.base import EngineOptions, run_from_host
    from videoinfer.engines.network import Network

    device, shape = open_device("cuda"), images.shape[1:]
    with device.activate():
        stream, options = device.stream(), EngineOptions(shape, shape, shape, len(images))
        engine = create_engine("torch", Network.load(folder / "model.onnx"), options, device)
        found = run_from_host(engine, images, stream)
        batch = engine.input_tensor(stream, images.shape)
        outputs = [stream.scratch(f"output {i}", o.shape, o.dtype) for i, o in enumerate(found)]

    def run() -> None:
        with device.activate():
            for _ in range(_BATCHES):
                engine.run(batch, outputs, stream)
            stream.wait()

    return run, found


@torch.no_grad()
def pytorch_runner(folder: Path, images: np.ndarray) -> Runner:
    model = NETWORKS[folder.name].build().eval()
    model.load_state_dict(torch.load(folder / "weights.pt"))
    if hasattr(model, "fuse"):
        # As Ultralytics' own `predict` does.
        model = model.fuse(verbose=False)
        model.model[-1].export, model.model[-1].format = True, "onnx"
    model = model.to("cuda", torch.float16, memory_format=torch.channels_last)
    batch = torch.from_numpy(images).to("cuda", torch.float16, memory_format=torch.channels_last)
    graph = torch.cuda.CUDAGraph()
    model(batch)
    with torch.cuda.graph(graph):
        outputs = model(batch)

    def run() -> object:
        for _ in range(_BATCHES):
            graph.replay()
        torch.cuda.synchronize()
        # The graph reads their memory.
        return model, batch

    run()
    return run, [
        o.float().cpu().numpy() for o in (outputs if type(outputs) is tuple else [outputs])
    ]


def error_of(name: str, found: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """The length of the difference over that of ONNX Runtime's output, at worst over the rows."""
    errors = []
    for row in range(len(found[0])):
        ours, theirs = [o[row] for o in found], [o[row % len(o)] for o in expected]
        if name == "yolo11m":
            # Pixels would drown the scores.
            ours, theirs = np.split(ours[0], [4]), np.split(theirs[0], [4])
        if name == "rt-detr":
            # It takes the best 300 of 8,400 queries in order, so rounding reorders them and swaps
            # a few. Each is paired with the nearest box, and the furthest tenth is left out.
            distances = np.abs(theirs[1][:, None] - ours[1]).sum(2)
            kept = np.argsort(distances.min(1))[: len(distances) * 9 // 10]
            ours, theirs = [o[distances.argmin(1)[kept]] for o in ours], [o[kept] for o in theirs]
        errors += [
            np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(ours, theirs, strict=True)
        ]
    return float(np.max(errors))


def rates(runs: Sequence[Callable[[], object]], batch: int) -> list[float]:
    """Images a second. They take turns, so that the GPU's clock is the same for all."""
    seconds: list[list[float]] = [[] for _ in runs]
    for _ in range(_ROUNDS):
        for run, times in zip(runs, seconds, strict=True):
            started = time.perf_counter()
            run()
            times.append(time.perf_counter() - started)
    return [_BATCHES * batch / statistics.median(times) for times in seconds]


def measure(folder: Path, loaded: Callable[[], object], turn: AbstractContextManager) -> bool:
    """Print its line. The result is whether the engine is right, and at least as fast."""
    name, batch = folder.name, NETWORKS[folder.name].batch
    try:
        images, *expected = np.load(folder / "reference.npz").values()
        images = np.resize(images, (batch, *images.shape[1:]))
        makers = [engine_runner, *[pytorch_runner] * NETWORKS[name].can_be_captured]
        runs, found = zip(*(make(folder, images) for make in makers), strict=True)
    finally:
        loaded()
    with turn:
        speeds = rates(runs, batch)
    errors = [error_of(name, outputs, expected) for outputs in found]
    figures = "".join(f"{a:9,.0f}{b:8.4f}" for a, b in zip(speeds, errors, strict=True))
    if len(speeds) > 1:
        figures += f"{speeds[0] / speeds[1]:7.2f}"
    print(f"{name:11}{NETWORKS[name].side:5}{batch:6}{figures}", flush=True)
    return speeds[0] >= speeds[-1] and errors[0] <= _MAX_ERROR


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("footage", type=Path)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--scratch", type=Path, help="keeps the exports, about 2 GB")
    parser.add_argument(
        "--dynamo", action="store_true", help="in place of the TorchScript exporter"
    )
    parser.add_argument("--export-only", action="store_true", help="needs no GPU")
    options = parser.parse_args()

    names, context = list(dict.fromkeys(options.networks)), get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as temporary,
        context.Manager() as manager,
        ProcessPoolExecutor(len(names), context) as pool,
    ):
        arguments = options.footage, options.scratch or Path(temporary), options.dynamo
        files = [job.result() for job in [pool.submit(export, name, *arguments) for name in names]]
        if options.export_only:
            print(*files, sep="\n")
            return
        print(f"Images a second on {torch.cuda.get_device_name()}, and errors against ONNX Runtime")
        print("network     side batch   engine   error  PyTorch   error  ratio", flush=True)
        # All load side by side, and then each has the GPU to itself.
        loaded, turn = manager.Barrier(len(names)).wait, manager.Lock()
        jobs = [pool.submit(measure, file.parent, loaded, turn) for file in files]
        missed = [name for name, job in zip(names, jobs, strict=True) if not job.result()]
    if missed:
        raise SystemExit(f"slower than PyTorch, or off by over {_MAX_ERROR}: {', '.join(missed)}")


if __name__ == "__main__":
    main()
