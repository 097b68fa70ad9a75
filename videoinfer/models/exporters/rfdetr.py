"""The metadata that RF-DETR's exporter writes."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from ...engines.network import Network
from .base import Exported

_KEY = "rfdetr_inference"


class _Metadata(msgspec.Struct):
    """Those of its fields that bear on the results. A value that is not listed is refused."""

    task: str
    means: list[float]
    stds: list[float]
    num_classes: Annotated[int, Meta(ge=0, le=100_000)]
    class_id_to_name: dict[int, str] = {}
    pixel_scale: float = 1 / 255
    resize_antialias: bool = False
    channel_order: Literal["RGB"] = "RGB"
    resize_interpolation: Literal["bilinear"] = "bilinear"
    box_format: Literal["cxcywh_normalized"] = "cxcywh_normalized"


def read(network: Network) -> Exported | None:
    if _KEY not in network.metadata:
        return None
    said = msgspec.json.decode(network.metadata[_KEY], type=_Metadata)
    # There is one logit more than there are classes, but COCO's sparse numbers give it a name.
    names = {said.num_classes: "__background__"} | said.class_id_to_name
    settings = {
        "task": "detect",
        "head": "sigmoid_detr",
        "names": [names.get(number, str(number)) for number in range(said.num_classes + 1)],
        "resize": "stretch",
        "interpolation": "pillow_bilinear" if said.resize_antialias else "bilinear",
        "scale": said.pixel_scale,
        "mean": said.means,
        "std": said.stds,
    }
    reason = f"its task is {said.task!r}, of which only the boxes can be read, with task 'detect'"
    unknown = {} if said.task == "detect" else {"task": reason}
    return Exported(origin="RF-DETR's metadata", settings=settings, unknown=unknown)
