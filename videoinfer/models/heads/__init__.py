"""Output heads, which decode a detector's outputs into candidate boxes."""

# The values of the setting `head`, and what makes each `BoxHead`, which is imported on first use.
HEADS = {
    "yolov5": "videoinfer.models.heads.yolo:YoloV5Head",
    "yolov5_raw": "videoinfer.models.heads.yolo:YoloV5RawHead",
    "yolov8": "videoinfer.models.heads.base:CentredHead",
    "yolo_nms_free": "videoinfer.models.heads.base:ListedHead",
    "yolox": "videoinfer.models.heads.yolo:YoloxHead",
    "detr": "videoinfer.models.heads.detr:DetrHead",
    "rtdetr": "videoinfer.models.heads.detr:rtdetr_head",
}
