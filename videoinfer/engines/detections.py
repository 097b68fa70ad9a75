"""What a detector's graph shows beyond its outputs, as it is noted in the network's metadata.

Importing this does not load the library onnx.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import msgspec

from ..errors import ModelError

NOTES_KEY = "videoinfer.graph"


class Tail(msgspec.Struct, frozen=True):
    """The threshold and NMS that a graph ended in, which were cut off for our kernels to do.

    Attributes:
        limit: How many objects it kept at most.
        corners: Whether the boxes that it was given are corners, not a centre and a size.
    """

    confidence: float
    iou_limit: float
    limit: int
    agnostic: bool = False
    corners: bool = True


class GraphNotes(msgspec.Struct, frozen=True, omit_defaults=True):
    """What was seen in a detector's graph, and what was done to its end.

    Attributes:
        has_hybrid_encoder: The neck of RT-DETR, which D-FINE and DEIM share, as they do its input.
        has_dino_backbone: Then it takes ImageNet's mean and std instead, as DEIMv2 does.
        has_threshold: Whether it gave labels, boxes and scores of only the objects that it chose.
        class_count: Of such labels, if the graph shows it.
        normalized_boxes: Whether such boxes are fractions, which a blank image may not show.
    """

    has_hybrid_encoder: bool = False
    has_dino_backbone: bool = False
    has_threshold: bool = False
    class_count: int | None = None
    normalized_boxes: bool | None = None
    tail: Tail | None = None

    @classmethod
    def of(cls, metadata: Mapping[str, str]) -> Self:
        try:
            return msgspec.json.decode(metadata.get(NOTES_KEY, "{}"), type=cls)
        except msgspec.DecodeError as error:
            raise ModelError(f"{NOTES_KEY} in its metadata cannot be read: {error}") from None


class ListedOutputs(NamedTuple):
    """The places, among a model's outputs, of its labels, boxes and scores."""

    labels: int
    boxes: int
    scores: int

    @classmethod
    def among(
        cls, names: Sequence[str], ranks: Sequence[int], are_integers: Sequence[bool]
    ) -> Self | None:
        """Types count for more than names, which exporters' callers often give in another order."""
        if len(ranks) < 3:
            return None
        vectors = [index for index, rank in enumerate(ranks) if rank == min(ranks)]
        tables = [index for index, rank in enumerate(ranks) if rank == min(ranks) + 1]
        labels = [index for index in vectors if are_integers[index]] or [
            index
            for index, name in enumerate(names)
            if index in vectors and ("label" in name.lower() or "class" in name.lower())
        ]
        if len(vectors) != 2 or len(labels) != 1 or not tables:
            return None
        named = (index for index, name in enumerate(names) if "box" in name.lower())
        boxes = next((index for index in named if index in tables), tables[0])
        return cls(labels[0], boxes, sum(vectors) - labels[0])
