"""Seeded: what goes into a model's input through any geometry comes back to where it was."""

import numpy as np
import pytest

from videoinfer.devices.gpu import GpuStream
from videoinfer.frames import HostPicture, Layout, picture_format
from videoinfer.models.preprocess import PreprocessKernel, letterbox, upload_rows
from videoinfer.models.probe import ProbeOutputs
from videoinfer.models.settings import Settings
from videoinfer.models.tasks.base import GpuBatch, task_class

RESIZES = ["letterbox", "letterbox_top_left", "stretch", "center_crop"]
FILTERS = ["bilinear", "pillow_bilinear", "pillow_bicubic"]


class Scene:
    """A round blur in a stored picture, at a known place of the picture as it is shown."""

    def __init__(self, seed):
        random = np.random.default_rng(seed)
        width, height = random.integers(120, 260, 2).tolist()
        aspect = random.choice([1, 1, 0.75, 10 / 11, 4 / 3, 2])
        transposed, flip_x, flip_y = random.integers(2, size=3)
        turn = np.diag([1 - 2 * flip_x, 1 - 2 * flip_y]) @ np.eye(2)[:: 1 - 2 * transposed]
        self.format = picture_format(
            Layout((3,)), (width, height), np.eye(3, 4), turn=turn, pixel_aspect=aspect
        )
        squared = np.array([round(width * aspect), height])
        self.shown_size = squared[:: 1 - 2 * transposed]
        near = np.rint(random.uniform(0, 0.15, 2) * self.shown_size) * random.integers(2)
        far = self.shown_size - np.rint(random.uniform(0, 0.15, 2) * self.shown_size) * (seed % 2)
        self.region = np.hstack([near, far])

        resize = RESIZES[seed // 2 % 4]
        self.size = tuple((2 * random.integers(32, 64, 2)).tolist())
        self.settings = Settings(
            resize=resize,
            interpolation=FILTERS[seed % 3],
            crop_fraction=random.choice([1, 0.875]),
            fill=0.0,
            names=("marker",),
            head="yolo_nms_free",
            normalized_boxes=False,
        )
        # Near enough to the middle that neither a region nor a centre crop cuts it.
        reach = 0.03 * (far - near).min() if resize == "center_crop" else 0.2 * (far - near)
        self.point = (near + far) / 2 + random.uniform(-1, 1, 2) * reach
        spread = 0.03 * (far - near).min() + 1
        x, y = (np.arange(width) + 0.5) * squared[0] / width, np.arange(height) + 0.5
        across, down = np.meshgrid(x, y)[:: 1 - 2 * transposed]
        across = self.shown_size[0] - across if flip_x else across
        down = self.shown_size[1] - down if flip_y else down
        distances = np.hypot(across - self.point[0], down - self.point[1]) / spread
        levels = np.rint(255 * np.exp(-(distances**2) / 2)).astype(np.uint8)
        self.picture = HostPicture(self.format, (np.dstack([levels] * 3),))
        self.rows = letterbox(self.format, self.region[None], self.size, self.settings)

    def model_input(self, stream):
        preprocess = PreprocessKernel(self.settings)
        image = np.empty((1, 3, *self.size), "f4")
        if isinstance(stream, GpuStream):
            picture = stream.device.adopt(self.picture)
            tensor = stream.scratch("images", image.shape, "f4")
            preprocess.launch(stream, upload_rows(stream, [picture], self.rows), tensor)
            stream.download(tensor, image, "checks")
            stream.wait()
        else:
            preprocess.fill(self.picture, self.rows[0], image[0])
        return image[0, 0]

    def in_frame(self, stream, box):
        """Where postprocessing puts a box of the input."""
        output = np.array([[[*box, 0.9, 0]]], "f4")
        task = task_class(self.settings)(ProbeOutputs([output[0]], self.size, self.settings))
        if not isinstance(stream, GpuStream):
            return task.read(self.rows, [output], self.size).objects.xyxy[0]
        picture = stream.device.adopt(self.picture)
        tensor = stream.scratch("output", output.shape, "f4")
        stream.upload(output, tensor, "checks")
        table = upload_rows(stream, [picture], self.rows)
        finish = task.launch(GpuBatch(stream, table, self.rows, [tensor], self.size))
        stream.wait()
        return finish().objects.xyxy[0]


def test_a_marker_is_reported_where_it_was_drawn(stream):
    for seed in range(200):
        scene = Scene(seed)
        assert (scene.format.width, scene.format.height) == tuple(scene.shown_size)
        image = scene.model_input(stream)
        y, x = (
            (axis + 0.5).ravel() @ image.ravel() / image.sum() for axis in np.indices(scene.size)
        )
        box = scene.in_frame(stream, [x - 2, y - 2, x + 2, y + 2])
        # A slip of half a pixel, at either scale, is several times this.
        np.testing.assert_allclose((box[:2] + box[2:]) / 2, scene.point, atol=0.06, err_msg=seed)


@pytest.mark.parametrize("resize", RESIZES)
def test_the_way_in_and_the_way_back_agree_at_any_size(resize):
    random = np.random.default_rng(RESIZES.index(resize))
    for _ in range(500):
        stored = np.rint(2 ** random.uniform(0, 14, 2)).astype(int)
        turn = np.diag(random.choice([-1, 1], 2)) @ np.eye(2)[random.permutation(2)]
        aspect = 2 ** random.uniform(-1, 1)
        format = picture_format(
            Layout((3,)), tuple(stored), np.eye(3, 4), turn=turn, pixel_aspect=aspect
        )
        near = random.integers([format.width, format.height])
        far = random.integers(near, [format.width, format.height]) + 1
        size = tuple(random.integers(2, 1300, 2).tolist())
        [row] = letterbox(
            format, np.hstack([near, far])[None].astype(float), size, Settings(resize=resize)
        )

        content, (step, origin) = row["content"].reshape(2, 2), row["to_frame"].astype(float)
        assert (content[0] >= 0).all() and (content[1] > content[0]).all()
        assert (content[1] <= size[::-1]).all()
        shown = content * step + origin
        if resize == "center_crop":
            assert (shown[0] > near - 0.01).all() and (shown[1] < far + 0.01).all()
            assert (np.abs(shown.mean(axis=0) - (near + far) / 2) <= step / 2 + 0.01).all()
        else:
            np.testing.assert_allclose(shown, [near, far], atol=0.01 + 1e-4 * step.max())

        point = random.uniform(*content)
        read_at = row["to_stored"] @ [*point, 1]
        back = np.linalg.solve(format.to_stored, [*read_at, 1])[:2]
        np.testing.assert_allclose(point * step + origin, back, atol=0.01 + 1e-4 * step.max())
        bounds = row["stored_bounds"].reshape(2, 2)
        assert (
            (bounds[0] >= 0).all() and (bounds[0] < bounds[1]).all() and (bounds[1] <= stored).all()
        )
        assert (read_at > bounds[0] - 0.5).all() and (read_at < bounds[1] + 0.5).all()
