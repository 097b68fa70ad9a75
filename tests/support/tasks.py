"""Runs a task on made-up outputs, through its kernels or their CPU references."""

import numpy as np

from videoinfer.devices.gpu import GpuStream
from videoinfer.frames import rgb_picture
from videoinfer.models.preprocess import letterbox, upload_rows, whole_frame
from videoinfer.models.probe import ProbeOutputs
from videoinfer.models.settings import Settings
from videoinfer.models.tasks.base import GpuBatch, create_task

SIZE = (96, 160)
# Letterboxed into SIZE at half scale, below 8 rows of padding.
PICTURE = rgb_picture(np.zeros((160, 320, 3), np.uint8))


def run_task(stream, name, outputs, output_names=(), **settings):
    settings = Settings.parse({"task": name, "name": "test", **settings}, "test")
    output_names = output_names or [f"output{index}" for index in range(len(outputs))]
    task = create_task(ProbeOutputs([item[0] for item in outputs], SIZE, settings, output_names))
    rows = letterbox(
        PICTURE.format, whole_frame(PICTURE.format).repeat(len(outputs[0]), 0), SIZE, task.settings
    )
    if not isinstance(stream, GpuStream):
        return task.read(rows, outputs, SIZE)
    tensors = [
        stream.scratch(f"output {i}", item.shape, item.dtype) for i, item in enumerate(outputs)
    ]
    for output, tensor in zip(outputs, tensors, strict=True):
        stream.upload(output, tensor, "checks")
    pictures = [stream.device.adopt(PICTURE)] * len(rows)
    finish = task.launch(GpuBatch(stream, upload_rows(stream, pictures, rows), rows, tensors, SIZE))
    stream.wait()
    return finish()
