"""The overlay's speed at 1080p with 20 labelled boxes.

Usage: python -m benchmarks.micro.overlay [--device cuda]
`paint` and `update` are wall time for a new record on every frame. `GPU` is the time between two
CUDA events around the upload and the kernels, without the download.
"""

import argparse
import statistics
import time
from dataclasses import replace

import cv2
import numpy as np

from videoinfer.devices import open_device
from videoinfer.devices.gpu import GpuDevice
from videoinfer.frames import HostPicture, Layout, picture_format, yuv_to_rgb
from videoinfer.overlay import DrawOptions
from videoinfer.overlay.canvas import viewport_of
from videoinfer.overlay.display_list import display_list_of
from videoinfer.overlay.painter import GpuPainter, Painter
from videoinfer.overlay.regions import Regions
from videoinfer.overlay.scene import LineOrZone, Scene
from videoinfer.results import Result, mask_from_window, plain_objects

SIZE = WIDTH, HEIGHT = 1920, 1080
BOXES, BOX = 20, (120, 260)
WARM_UP, FRAMES = 40, 200
LINES_AND_ZONES = (
    LineOrZone("zone", "yard", ((0.1, 0.4), (0.5, 0.35), (0.6, 0.9), (0.05, 0.95)), (7,)),
    LineOrZone("line", "gate", ((0.55, 0.4), (0.95, 0.7)), (31, 28)),
)


def picture(planes=(1, 2), standard="bt709", full_range=False, bits=8, rotated=False):
    layout = Layout(planes, 1 + (bits > 8), (1, 1))
    width, height = SIZE[::-1] if rotated else SIZE
    rotation = np.array([[0, -1], [1, 0]]) if rotated else None
    to_rgb = yuv_to_rgb(standard, full_range=full_range, bits=bits)
    shapes = [(height, width, 1), *[(height // 2, width // 2, count) for count in planes[1:]]]
    random = np.random.default_rng(0)
    return HostPicture(
        picture_format(layout, (width, height), to_rgb, turn=rotation),
        tuple(random.integers(2**bits, size=shape, dtype=layout.dtype) for shape in shapes),
    )


def results(extras: bool):
    """Tracks that wander, with scores that change, and perhaps masks and keypoints."""
    random, names = np.random.default_rng(0), np.array(["person", "car", "bicycle"], object)
    homes = random.uniform(100, np.subtract(SIZE, BOX) - 100, (BOXES, 2))
    pose = random.uniform(0, BOX, (BOXES, 17, 2))
    oval = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, BOX).astype(bool)
    for frame in range(WARM_UP + FRAMES):
        corners = homes + 90 * np.sin(homes + frame / 30)
        scores, classes = random.uniform(0.6, 0.95, BOXES), np.arange(BOXES) % len(names)
        boxes = np.column_stack([corners, corners + BOX, scores, classes])
        objects = plain_objects(boxes, names, "detector")
        objects.tracker_id = np.arange(BOXES)
        if extras:
            masks = [mask_from_window(oval, x, y, SIZE[::-1]) for x, y in corners.astype(int)]
            keypoints = np.dstack([corners[:, None] + pose, np.ones((BOXES, 17))])
            objects = replace(objects, masks=np.array(masks), keypoints=keypoints.astype("f4"))
        yield Result("a", frame, frame / 30, *SIZE, objects)


def gpu_seconds(painter: GpuPainter, source, scene: Scene) -> float:
    import cupy

    stream, viewport = painter.stream, viewport_of(source.format, SIZE)
    drawing = display_list_of(scene, viewport)
    start, end = cupy.cuda.Event(), cupy.cuda.Event()
    # The GPU is kept busy while Python queues the work, or the events would time Python.
    # This also empties its cache.
    ballast = stream.scratch("ballast", (1 << 28,), np.uint8)
    for _ in range(32):
        stream.clear(ballast)
    cupy.cuda.runtime.eventRecord(start.ptr, stream.handle)
    painter.launch(source, viewport, drawing, SIZE)
    cupy.cuda.runtime.eventRecord(end.ptr, stream.handle)
    stream.wait()
    return cupy.cuda.get_elapsed_time(start, end) / 1000


def measure(device, host_picture, options: DrawOptions, extras: bool = False) -> str:
    source, scene, painter = device.adopt(host_picture), Scene(options), Painter(device)
    timed = GpuPainter(device.stream()) if isinstance(device, GpuDevice) else None
    taken = {"update": [], "paint": []} | ({"GPU": []} if timed else {})
    for result in results(extras):
        started = time.perf_counter()
        scene.update(result, {"detector"}, LINES_AND_ZONES if extras else ())
        boxes = (result.objects.xyxy / [*SIZE, *SIZE]).tolist() if options.pixelate else []
        scene.pixelated = Regions(list(zip(result.objects.labels, boxes, strict=False)))
        updated = time.perf_counter()
        painter.paint(source, scene, SIZE)
        taken["paint"].append(time.perf_counter() - updated)
        taken["update"].append(updated - started)
        if timed:
            taken["GPU"].append(gpu_seconds(timed, source, scene))
    medians = {name: statistics.median(each[WARM_UP:]) * 1e6 for name, each in taken.items()}
    return "  ".join(f"{name} {median:7,.0f} us" for name, median in medians.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    device = open_device(parser.parse_args().device)
    plain, planar = DrawOptions(trail_seconds=0), (1, 1, 1)
    cases = {
        "boxes and labels, NV12": (picture(), plain),
        "  planar": (picture(planar), plain),
        "  planar, BT.601": (picture(planar, "bt601"), plain),
        "  planar, full range": (picture(planar, full_range=True), plain),
        "  P010": (picture(bits=16), plain),
        "  rotated": (picture(rotated=True), plain),
        "with trails": (picture(), DrawOptions()),
        "with all else too": (picture(), DrawOptions(pixelate=("car",)), True),
    }
    print(f"{device.name}: {device.description}")
    with device.activate():
        for name, case in cases.items():
            print(f"{name:24}{measure(device, *case)}")


if __name__ == "__main__":
    main()
