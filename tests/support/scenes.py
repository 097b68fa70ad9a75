"""Made-up results to draw, and ways to paint them and look at the outcome."""

import numpy as np

from tests.support import reference
from videoinfer.devices.base import CpuDevice
from videoinfer.devices.gpu import GpuStream
from videoinfer.frames import HostPicture, Layout, picture_format, yuv_to_rgb
from videoinfer.overlay import DrawOptions
from videoinfer.overlay.canvas import canvas_size
from videoinfer.overlay.painter import Painter
from videoinfer.overlay.scene import LineOrZone, Scene
from videoinfer.results import Objects, Result, mask_from_window

SIZE = WIDTH, HEIGHT = 200, 120
NOTHING = dict.fromkeys(["boxes", "labels", "masks", "skeletons", "zones", "trail_seconds"], 0)
ZONE = LineOrZone("zone", "yard", ((0.1, 0.3), (0.5, 0.2), (0.35, 0.55), (0.6, 0.9), (0, 1)), (2,))
LINE = LineOrZone("line", "gate", ((0.55, 0.7), (0.95, 0.5)), (3, 1))
# COCO's 17, in fractions of a box.
POSE = (
    np.array(
        [
            [50, 54, 46, 60, 40, 70, 30, 82, 18, 90, 12, 62, 38, 66, 34, 68, 30],
            [10, 7, 7, 9, 9, 22, 22, 38, 38, 52, 52, 54, 54, 75, 75, 95, 95],
        ]
    ).T
    / 100
)


def objects(boxes, label="person", model="detector", **fields):
    xyxy = np.array(boxes, np.float32).reshape(-1, 4)
    labels, models = (np.full(len(xyxy), name, object) for name in (label, model))
    if "tracker_id" in fields:
        fields["tracker_id"] = np.array(fields["tracker_id"], np.int64)
    scores, classes = np.full(len(xyxy), 0.87, np.float32), np.zeros(len(xyxy), np.int32)
    return Objects(xyxy, scores, classes, labels, models, **fields)


def result(found=None, frame=0, size=SIZE, **fields):
    return Result("a", frame, frame / 10, *size, objects([]) if found is None else found, **fields)


def posed(boxes):
    corners = np.array(boxes, float)[:, None]
    points = corners[..., :2] + POSE * (corners[..., 2:] - corners[..., :2])
    return np.dstack([points, np.ones(points.shape[:2])]).astype(np.float32)


def mask_of(pixels):
    return mask_from_window(pixels, 0, 0, pixels.shape)


def ring(box, size=SIZE):
    y, x = np.mgrid[: size[1], : size[0]] + 0.5
    x0, y0, x1, y1 = box
    distance = np.hypot((2 * x - x0 - x1) / (x1 - x0), (2 * y - y0 - y1) / (y1 - y0))
    return mask_of((distance < 1) & (distance > 0.4))


def busy_result(frame, size=SIZE):
    """Something of every kind, on the move."""
    boxes = np.array([[0.05, 0.25, 0.3, 0.9], [0.4, 0.2, 0.6, 0.7], [0.75, -0.1, 1.1, 0.5]])
    boxes = (boxes + np.tile([frame / 70, np.sin(frame) / 40], 2)) * np.tile(size, 2)
    found = objects(
        boxes,
        label=["person", "person", "face"],
        tracker_id=[1, 2, -1],
        keypoints=posed(boxes),
        masks=np.array([ring(boxes[0], size), None, ring(boxes[2], size)]),
        attributes={"coat": np.array([{"label": "red"}, None, {"text": f"A{frame}"}])},
    )
    y, x = np.mgrid[: size[1], : size[0]]
    masks = {"road": mask_of(y > size[1] * 0.8 + x / 20), "sky": mask_of(y < size[1] / 9)}
    answers = {"attributes": {"weather": {"label": "sun"}}, "segmentation": {"s": {"masks": masks}}}
    return result(found, frame, size, **answers)


def scene_of(*results, lines_and_zones=(), **options):
    scene = Scene(DrawOptions(**options))
    for each in results:
        scene.update(each, {"detector"}, lines_and_zones)
    return scene


def only(*results, lines_and_zones=(), **options):
    """A scene with just the options that are named."""
    return scene_of(*results, lines_and_zones=lines_and_zones, **NOTHING | options)


def nv12_picture(canvas):
    height, width = len(canvas) * 2 // 3, canvas.shape[1]
    to_rgb = yuv_to_rgb("bt709", full_range=False)
    format = picture_format(Layout((1, 2), 1, (1, 1)), (width, height), to_rgb)
    return HostPicture(
        format, (canvas[:height, :, None], canvas[height:].reshape(height // 2, -1, 2))
    )


def grey(size=SIZE):
    return np.full((size[1] * 3 // 2, size[0]), 128, np.uint8)


def noise(size=SIZE):
    return np.random.default_rng(0).integers(16, 236, grey(size).shape, np.uint8)


def device_of(stream):
    return stream.device if isinstance(stream, GpuStream) else CpuDevice()


def painted(scene, picture=None, size=None, device=None):
    """On a picture or an NV12 array, by default a grey one on the CPU."""
    picture, device = grey() if picture is None else picture, device or CpuDevice()
    picture = nv12_picture(picture) if isinstance(picture, np.ndarray) else picture
    size = size or canvas_size(picture.format)
    return Painter(device).paint(device.adopt(picture), scene, size).copy()


def luma(canvas):
    return canvas[: len(canvas) * 2 // 3]


def marked(canvas):
    """The pixels of a grey picture that were drawn on."""
    return luma(canvas) != 128


def extent(pixels):
    rows, columns = np.nonzero(pixels)
    return columns.min(), rows.min(), columns.max() + 1, rows.max() + 1


def to_rgb(canvas):
    chroma = canvas[len(canvas) * 2 // 3 :].astype(float)
    cb, cr = (chroma[:, start::2].repeat(2, axis=0).repeat(2, axis=1) for start in range(2))
    return reference.to_rgb(luma(canvas).astype(float), cb, cr, "bt709", False, 8).transpose(
        1, 2, 0
    )
