"""What to type here for names that people know from Ultralytics and supervision."""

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
MODEL_METHODS = {
    "predict": "model.commit(image).result(), or vi.run(source, model=file) for a video",
    "track": "vi.run(source, model=file, track=True)",
    "names": "result.objects.labels",
    "val": "the command videoinfer eval",
}
RESULT_FIELDS = {
    "boxes": "result.objects.xyxy",
    "masks": "result.objects.masks",
    "keypoints": "result.objects.keypoints",
    "names": "result.objects.labels",
    "probs": "result.attributes",
    "path": "result.source",
    "orig_img": "result.image.to_array(), with images=True",
    "orig_shape": "result.height and result.width",
    "plot": "result.draw()",
    "show": "result.draw().show()",
    "save": "result.draw().save(path)",
}
OBJECTS_FIELDS = {
    "conf": "objects.confidence",
    "cls": "objects.class_id",
    "id": "objects.tracker_id",
    "boxes": "objects.xyxy",
    "mask": "objects.masks",
}


def refuse_options(given: Iterable[str], hints: Mapping[str, str]) -> None:
    for name in given:
        if name in hints:
            raise SettingsError(f"unknown option {name!r}: give {hints[name]}")


def no_attribute(owner: object, name: str, hints: Mapping[str, str]) -> AttributeError:
    hint = f": use {hints[name]}" if name in hints else ""
    message = f"{type(owner).__name__!r} object has no attribute {name!r}{hint}"
    return AttributeError(message, name=name, obj=owner)
