"""Convolutions and matrix products with one set of weights, and their epilogues."""

import torch
from torch import Tensor
from torch.nn import functional

from . import hopper
from .epilogue import Epilogue
from .launch import SlidingWindow, is_queued
from .passes import dense_channels


def convolve(
    x: Tensor, weight: Tensor, window: SlidingWindow, groups: int, epilogue: Epilogue
) -> Tensor:
    if groups == 1 and (y := hopper.convolve(x, weight, window, epilogue)) is not None:
        return y
    x, (before, after), bias = dense_channels(x), window[3:], None
    if before != after:
        x, before = functional.pad(x, (before[1], after[1], before[0], after[0])), (0, 0)
    # PyTorch adds a bias in a pass of its own, which is slower than ours.
    if not is_queued():
        bias, epilogue = epilogue.bias, epilogue._replace(bias=None)
    return epilogue(
        functional.conv2d(x, weight, bias, window.stride, before, window.dilation, groups)
    )


def linear(x: Tensor, weight: Tensor, epilogue: Epilogue) -> Tensor:
    """The weights are [outputs, inputs]. The channels are last, also in a residual."""
    if hopper.is_available() and x.dtype == torch.float16 and x.numel():
        residual = None if epilogue.residual is None else as_pixels(epilogue.residual)
        y = hopper.convolve(
            as_pixels(x),
            weight[..., None, None],
            SlidingWindow(),
            epilogue._replace(residual=residual),
        )
        if y is not None:
            return from_pixels(y, x)
    return linear_epilogue(
        functional.linear(x, weight, epilogue.bias), epilogue._replace(bias=None)
    )


def linear_epilogue(y: Tensor, epilogue: Epilogue) -> Tensor:
    residual = None if epilogue.residual is None else as_pixels(epilogue.residual)
    return from_pixels(epilogue._replace(residual=residual)(as_pixels(y)), y)


def as_pixels(x: Tensor, rows: int = 1) -> Tensor:
    """A matrix product is a 1x1 convolution of images that have one line."""
    return x.reshape(rows, 1, -1, x.shape[-1]).permute(0, 3, 1, 2)


def from_pixels(y: Tensor, like: Tensor) -> Tensor:
    return y.permute(0, 2, 3, 1).reshape(*like.shape[:-1], y.shape[1])
