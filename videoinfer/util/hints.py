"""What to type in place of the options that people know from Ultralytics."""

from collections.abc import Iterable, Mapping

from ..errors import SettingsError

MODEL_SETTINGS = {
    "conf": "confidence=0.4",
    "classes": 'labels=["person"]',
    "iou": "nms_iou=0.5",
    "imgsz": "size=640",
    "half": 'precision="fp16"',
    "max_det": "max_objects=100",
    "batch": "batch_size=8",
}
RUN_OPTIONS = {name: f"model=vi.model(file, {own})" for name, own in MODEL_SETTINGS.items()} | {
    "conf": MODEL_SETTINGS["conf"],
    "classes": MODEL_SETTINGS["classes"],
    "vid_stride": "every=",
    "stream": "nothing, since results always stream",
    "persist": "track=True",
    "tracker": "track=True",
    "save": "video=DIR",
    "show": "images=True, and result.draw()",
    "verbose": "progress=True",
}


def refuse_options(given: Iterable[str], hints: Mapping[str, str]) -> None:
    for name in given:
        if name in hints:
            raise SettingsError(f"unknown option {name!r}: give {hints[name]}")
