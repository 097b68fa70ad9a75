"""Chooses a model's input size, from its file, its settings and the shape of a source."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from ..devices.base import Shape
from ..errors import SettingsError
from .preprocess import InputLayout
from .settings import HeightWidth, Settings
from .tasks.base import task_class

if TYPE_CHECKING:
    # Describing a graph must not load ONNX.
    from ..engines.network import InputSpec

# Their models are trained on one shape of input alone.
_ONE_SHAPE_HEADS = "rtdetr", "sigmoid_detr", "heatmap", "simcc"


@dataclass(frozen=True)
class InputSizes:
    """The sizes, as height and width, in which a model takes its input.

    Its repr is part of the stored `fingerprint`, so neither its name nor the fields that it
    shows may change.

    Attributes:
        stride: For a model with free height and width, what both must be multiples of.
        focus: Whether each 2x2 block of pixels is folded into channels, as YOLOv5's Focus does.
        short_side: What a source's short side is scaled to, unless its long one would pass
            `largest`. The sides then go to the nearest multiple of `stride`, or `round_down`.
    """

    largest: HeightWidth
    stride: int | None = None
    focus: bool = False
    layout: InputLayout = field(default_factory=InputLayout, repr=False, compare=False)
    # The smallest and largest sizes that a built engine takes.
    limits: tuple[HeightWidth, HeightWidth] | None = field(default=None, repr=False)
    short_side: int | None = field(default=None, repr=False)
    round_down: bool = field(default=False, repr=False)

    @classmethod
    def of(cls, image: InputSpec, settings: Settings) -> InputSizes:
        channels = image.channels or (1 if settings.channels == "grey" else 3)
        layout = InputLayout(channels, image.channels_last, image.dtype == np.uint8)
        focus, asked, task = channels == 12, settings.size, task_class(settings)
        height, width = asked or task.default_size or (640, 640)
        is_square = height == width
        height = image.height * (1 + focus) if image.height else height
        width = image.width * (1 + focus) if image.width else width
        is_fixed = bool(image.height and image.width)
        # One number may give the free side of an input whose other is fixed.
        if asked not in (None, (height, width)) and (is_fixed or not is_square):
            fixed = f"({height if image.height else '?'}, {width if image.width else '?'})"
            raise SettingsError(f"size is {asked}, but the model is fixed at {fixed}")
        stride = settings.stride or 32
        if short := settings.short_side:
            if image.height or image.width or image.limits:
                raise SettingsError("short_side needs an ONNX file whose height and width are free")
            # By default there is room for the widest films.
            longest = max(max(asked or [round(short * 2.4)]) // stride, 1) * stride
            down = settings.rounding == "down"
            return cls((longest,) * 2, stride, focus, layout, short_side=short, round_down=down)
        # A pair that is not square is taken literally, and only detectors like other shapes.
        fitted = height == width and not image.height and task.finds_objects
        fitted &= settings.head not in _ONE_SHAPE_HEADS
        limits = None
        if image.limits:
            low, best, high = ((h * (1 + focus), w * (1 + focus)) for h, w in image.limits)
            limits = low, high
            # A fitted height is kept within them, whatever the size.
            if not (
                low[1] <= width <= high[1] and low[0] <= height and (fitted or height <= high[0])
            ):
                if asked:
                    raise SettingsError(f"size is {asked}, but it was built for {low} to {high}")
                (height, width), fitted = best, fitted and best[0] == best[1]
        if fitted and (height % stride or width % stride):
            raise SettingsError(f"size is {asked}, but must be a multiple of {stride}")
        return cls((height, width), stride if fitted else None, focus, layout, limits)

    def fitting(self, width: float, height: float) -> HeightWidth:
        """The smallest input that holds a picture of this shape at the model's resolution."""
        if self.stride is None:
            return self.largest
        scale = self.largest[0] / max(width, height)
        if self.short_side:
            scale = min(scale, self.short_side / min(width, height))
            # As transformers does, which rounds the short side and cuts the long one.
            sides = [
                int(s * scale + (1e-6 if s > min(width, height) else 0.5)) for s in (height, width)
            ]
            extra = 0 if self.round_down else self.stride // 2
            sides = [max((s + extra) // self.stride * self.stride, self.smallest[0]) for s in sides]
            return sides[0], sides[1]
        rows, columns = (
            math.ceil(max(1, round(side * scale)) / self.stride) for side in (height, width)
        )
        min_side = self.smallest[0]
        height, width = max(rows * self.stride, min_side), max(columns * self.stride, min_side)
        if self.limits:
            low = [math.ceil(side / self.stride) * self.stride for side in self.limits[0]]
            high = [side // self.stride * self.stride for side in self.limits[1]]
            return min(max(height, low[0]), high[0]), min(max(width, low[1]), high[1])
        return height, width

    @property
    def default(self) -> HeightWidth:
        """For 16:9 video."""
        return self.fitting(16, 9)

    @property
    def smallest(self) -> HeightWidth:
        if self.stride is None:
            return self.largest
        # Any thinner, and there are fewer anchors than the 300 that NMS-free models pick from.
        least = min(128, self.short_side or 128)
        side = min(math.ceil(least / self.stride) * self.stride, self.largest[0])
        return side, side

    def tensor_shape(self, size: HeightWidth) -> Shape:
        return self.layout.shape(size)
