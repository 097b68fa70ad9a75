"""What to type here for names that people know from Ultralytics and supervision."""

from collections.abc import Mapping

_IN_MODEL = "model=vi.model(file, {})".format

RUN_OPTIONS = {
    "conf": "confidence=",
    "classes": 'labels=["person"]',
    "iou": _IN_MODEL("nms_iou=0.5"),
    "imgsz": _IN_MODEL("size=640"),
    "half": _IN_MODEL('precision="fp16"'),
    "max_det": _IN_MODEL("max_objects=100"),
    "batch": _IN_MODEL("batch_size=8"),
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
    "val": "the command videoinfer eval",
}
RESULT_FIELDS = {
    "boxes": "result.objects.xyxy",
    "masks": "result.objects.masks",
    "keypoints": "result.objects.keypoints",
    "obb": "result.objects.obb",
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


def no_attribute(owner: object, name: str, hints: Mapping[str, str]) -> AttributeError:
    hint = f": use {hints[name]}" if name in hints else ""
    message = f"{type(owner).__name__!r} object has no attribute {name!r}{hint}"
    return AttributeError(message, name=name, obj=owner)
