"""Operators that read a picture between its pixels: Resize, GridSample and RoiAlign."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ....devices.base import Array
from ..kernels.passes import upsample_nearest
from .indexing import selected
from .registry import OnnxNode, TorchOp, operator

# A position so near to the middle between two pixels is a tie to ONNX Runtime.
_TIE = 1e-6
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x.astype(float) - 0.5 - _TIE),
    "round_prefer_ceil": lambda x: np.floor(x.astype(float) + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}


class _Axis(NamedTuple):
    """One axis of a Resize: its lengths, and the scale, which need not be quite their ratio."""

    old: int
    new: int
    scale: float

    def sources(self, transform: str) -> Array:
        """Where each new pixel lies among the old. In float32, for ONNX Runtime's ties."""
        x, scale = np.arange(self.new, dtype=np.float32), np.float32(self.scale)
        centres = (x + 0.5) / scale - 0.5
        offset = np.float32(self.old / 2) * (1 - self.new / (scale * self.old))
        places: dict[str, Array] = {
            "align_corners": x * (self.old - 1) / max(self.new - 1, 1),
            "asymmetric": x / scale,
            "half_pixel": centres,
            "half_pixel_symmetric": (offset + (x.astype(float) + 0.5) / scale - 0.5).astype(
                x.dtype
            ),
            "pytorch_half_pixel": centres * (self.new > 1),
            "tf_half_pixel_for_nn": (x + 0.5) / scale,
        }
        return places[transform]


@operator("Resize", "Upsample")
def _resize(node: OnnxNode) -> TorchOp:
    axes, mode = _resized_axes(node), node.choice("mode", "nearest", "linear", "cubic")
    transform = "asymmetric"
    if node.opset >= 11:
        transform = node.choice(
            "coordinate_transformation_mode",
            *"half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric "
            "tf_half_pixel_for_nn".split(),
        )
    if not axes:
        return lambda x: x
    if mode == "nearest":
        return _nearest(node, axes, transform)
    node.require(node.example().is_floating_point(), f"mode {mode} on whole numbers")
    if node.example().ndim == 4 and axes.keys() == {2, 3}:
        for corners in (False, True):
            if _is_as_in_torch(node, axes, transform, corners):
                return _interpolated([axes[2].new, axes[3].new], f"bi{mode}", corners)
    taps = {index: _taps(node, axis, transform) for index, axis in axes.items()}

    def resize(x: Tensor) -> Tensor:
        for index, (positions, weights) in taps.items():
            x = (x.movedim(index, -1)[..., positions] * weights).sum(-1).movedim(-1, index)
        return x

    return resize


def _resized_axes(node: OnnxNode) -> dict[int, _Axis]:
    """Those that change."""
    shape = node.example().shape
    # From opset 11 this is a region, which only tf_crop_and_resize reads. That is refused.
    node.resolved.add(1)
    scales, sizes = node.constant(2 if node.opset >= 11 else 1, "scales"), node.constant(3)
    indices = [axis % len(shape) for axis in node.attribute("axes", range(len(shape)))]
    old = np.array([shape[index] for index in indices], np.float32)
    if sizes:
        # A batch of one that is written here does no harm.
        if indices[0] == 0 and sizes[0] == 1 and len(shape) == 4 and not node.is_constant[0]:
            sizes[0] = shape[0]
        scales = np.array(sizes, np.float32) / old
        policy = node.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
        if policy != "stretch":
            scales[:] = scales.min() if policy == "not_larger" else scales.max()
            sizes = np.floor(scales * old + 0.5)
    else:
        sizes = np.array(scales, np.float32) * old
    axes = {
        index: _Axis(shape[index], int(size), float(scale))
        for index, size, scale in zip(indices, sizes, scales, strict=True)
    }
    if all(axis.old == axis.new for axis in axes.values()):
        return {}
    return {index: axis for index, axis in axes.items() if axis.scale != 1}


def _nearest(node: OnnxNode, axes: dict[int, _Axis], transform: str) -> TorchOp:
    positions = {}
    for index, axis in axes.items():
        rounding = "floor" if axis.scale >= 1 else "ceil"
        if node.opset >= 11:
            rounding = node.choice("nearest_mode", *_ROUNDINGS)
        rounded = _ROUNDINGS[rounding](axis.sources(transform)).clip(0, axis.old - 1)
        positions[index] = torch.tensor(rounded, dtype=torch.int64)
    if node.example().ndim == 4 and axes.keys() == {2, 3} and node.example().is_floating_point():
        # These keep the channels last. Each is used if it picks the very same pixels.
        size, factor = [axes[2].new, axes[3].new], axes[2].new // axes[2].old
        if factor and all(
            axis.new == axis.old * factor and positions[i].equal(torch.arange(axis.new) // factor)
            for i, axis in axes.items()
        ):
            return lambda x: upsample_nearest(x, factor)
        if all(positions[index].equal(_nearest_in_torch(axis)) for index, axis in axes.items()):
            return lambda x: functional.interpolate(x, size, mode="nearest")
    uploaded = {index: each.to(node.device) for index, each in positions.items()}
    return lambda x: selected(x, uploaded)


def _nearest_in_torch(axis: _Axis) -> Tensor:
    line = torch.arange(axis.old, dtype=torch.float32)[None, None]
    picked: Tensor = functional.interpolate(line, axis.new, mode="nearest")
    return picked.flatten().long()


def _is_as_in_torch(node: OnnxNode, axes: dict[int, _Axis], transform: str, corners: bool) -> bool:
    """Whether `interpolate`, which is one pass, gives this linear or cubic Resize."""
    if node.attribute("antialias") or node.attribute("exclude_outside"):
        return False
    if node.attribute("mode") == "cubic" and node.attribute("cubic_coeff_a", -0.75) != -0.75:
        return False
    own = "align_corners" if corners else "half_pixel"
    return all(
        np.allclose(axis.sources(transform), _Axis(*axis[:2], axis.new / axis.old).sources(own))
        for axis in axes.values()
    )


def _interpolated(size: list[int], mode: str, corners: bool) -> TorchOp:
    # In fp32 this enlarges a model's output, whose channels are cheaper to put first beforehand.
    return lambda x: functional.interpolate(
        x.contiguous() if x.dtype == torch.float32 else x, size, mode=mode, align_corners=corners
    )


def _taps(node: OnnxNode, axis: _Axis, transform: str) -> tuple[Tensor, Tensor]:
    """For each new pixel, the old ones that it is a sum of, and their weights."""
    is_cubic, is_smoothed = node.attribute("mode") == "cubic", node.attribute("antialias")
    shrinkage = min(axis.scale, 1) if is_smoothed else 1
    reach = math.ceil((2 if is_cubic else 1) / shrinkage)
    sources = axis.sources(transform).astype(float)[:, None]
    positions = np.floor(sources) + np.arange(1 - reach, 1 + reach)
    distance, a = np.abs(positions - sources) * shrinkage, node.attribute("cubic_coeff_a", -0.75)
    weights = (1 - distance).clip(0)
    if is_cubic:
        near = np.polyval([a + 2, -a - 3, 0, 1], distance)
        far = np.polyval([a, -5 * a, 8 * a, -4 * a], distance)
        weights = np.select([distance <= 1, distance < 2], [near, far])
    inside = positions.clip(0, axis.old - 1)
    if node.attribute("exclude_outside"):
        weights *= inside == positions
    weights /= weights.sum(1, keepdims=True)
    return (
        torch.tensor(inside, dtype=torch.int64, device=node.device),
        torch.tensor(weights, dtype=node.example().dtype, device=node.device),
    )


@operator("GridSample")
def _grid_sample(node: OnnxNode) -> TorchOp:
    mode = node.attribute("mode", "bilinear")
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    padding = node.attribute("padding_mode", "zeros")
    corners = bool(node.attribute("align_corners"))
    node.require(node.example().ndim in (4, 5), "other than two or three spatial dimensions")
    # In fp16, torch rounds positions to a fraction of a pixel, and on the CPU it misreads values
    # whose channels are last.
    return lambda x, grid: functional.grid_sample(
        x.float(), grid.float(), mode, padding, corners
    ).to(x.dtype)


@operator("AffineGrid")
def _affine_grid(node: OnnxNode) -> TorchOp:
    size, corners = node.constant(1), bool(node.attribute("align_corners"))
    rank = len(size) - 2
    identity = torch.eye(rank, rank + 1)[None]
    points = functional.affine_grid(identity, [1, *size[1:]], corners)
    points = functional.pad(points, (0, 1), value=1).to(node.device)[..., None, :]
    # Not a matrix product, which a GPU may round to TF32.
    return lambda theta: (
        (points * theta.reshape(-1, *[1] * rank, rank, rank + 1)).sum(-1).to(theta.dtype)
    )


@operator("RoiAlign")
def _roi_align(node: OnnxNode) -> TorchOp:
    node.choice("mode", "avg")
    modes = ["half_pixel", "output_half_pixel"][:: 1 if node.opset >= 16 else -1]
    is_centred = node.choice("coordinate_transformation_mode", *modes) == "half_pixel"
    scale, ratio = node.attribute("spatial_scale", 1.0), node.attribute("sampling_ratio", 0)
    bins = node.attribute("output_height", 1), node.attribute("output_width", 1)
    height, width = node.example().shape[2:]

    def extents(boxes: Tensor) -> Tensor:
        sides: Tensor = (boxes[:, 2:] - boxes[:, :2]).float() * scale
        return sides if is_centred else sides.clamp(min=1)

    most = [ratio, ratio]
    if ratio <= 0:
        # A box then has about one sample for each pixel, so the largest decides how many are made.
        node.require(node.is_constant[1], "sampling_ratio 0 and boxes that depend on the image")
        node.values_read.add(1)
        largest = functional.pad(extents(node.example(1)), (0, 0, 0, 1), value=1).amax(0).tolist()
        most = [math.ceil(side / count) for side, count in zip(largest[::-1], bins, strict=True)]

    def taps(start: Tensor, extent: Tensor, axis: int, length: int) -> tuple[Tensor, Tensor]:
        """The pixels that each bin of each box reads along an axis, and their weights."""
        step = (extent / bins[axis])[:, None, None]
        count = torch.full_like(step, ratio) if ratio > 0 else step.ceil().clamp(min=0)
        sample = torch.arange(most[axis], device=start.device)
        cell = torch.arange(bins[axis], device=start.device)[:, None]
        places = start[:, None, None] + step * (cell + (sample + 0.5) / count.clamp(min=1))
        share = ((sample < count) & (places >= -1) & (places <= length)) / count.clamp(min=1)
        places = places.nan_to_num().clamp(0, length - 1)
        fraction = places.frac()
        pixels = torch.cat([places, (places + 1).clamp(max=length - 1)], -1).long()
        return pixels, torch.cat([(1 - fraction) * share, fraction * share], -1)

    def align(x: Tensor, boxes: Tensor, images: Tensor) -> Tensor:
        corner, sides = boxes[:, :2].float() * scale - 0.5 * is_centred, extents(boxes)
        lines, down = taps(corner[:, 1], sides[:, 1], 0, height)
        columns, across = taps(corner[:, 0], sides[:, 0], 1, width)
        lines = (lines + images[:, None, None] * height) * width
        pixels = lines[:, :, None, :, None] + columns[:, None, :, None, :]
        weights = down[:, :, None, :, None] * across[:, None, :, None, :]
        table, per_bin = x.permute(0, 2, 3, 1).flatten(0, 2), 4 * most[0] * most[1]
        sums = functional.embedding_bag(
            pixels.reshape(-1, per_bin),
            table,
            mode="sum",
            per_sample_weights=weights.reshape(-1, per_bin).to(x.dtype),
        )
        return sums.reshape(len(boxes), *bins, x.shape[1]).permute(0, 3, 1, 2)

    return align
