"""Tone mapping and deinterlacing on the CPU: the references for the kernels' effects."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from ..frames import Hdr

# `tone_map` in kernels/colour.cuh gives the reasons for these.
_WHITE_NITS, _HLG_PEAK_NITS, _PQ_PEAK_NITS = 203, 1000, 10_000
_KNEE = 0.6
_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_TINY = 1e-12
# So that the intermediate arrays stay in the processor's cache.
_CHUNK_PIXELS = 16_384


def tone_mapped(rgb: NDArray[np.float32], hdr: Hdr) -> NDArray[np.float32]:
    """From `[3, ...]` HDR levels in 0-255 to SDR levels of BT.709."""
    pixels = rgb.reshape(3, -1)
    result, to_bt709 = np.empty_like(pixels), hdr.to_bt709.astype(np.float32)
    to_light = _pq_light if hdr.transfer == "pq" else _hlg_light
    for start in range(0, pixels.shape[1], _CHUNK_PIXELS):
        chunk = np.s_[:, start : start + _CHUNK_PIXELS]
        light = _mixed(to_bt709, to_light(pixels[chunk] / 255))
        peak = np.maximum(light.max(axis=0), _KNEE)
        excess = peak - _KNEE
        light *= (_KNEE + (1 - _KNEE) * excess / (1 - _KNEE + excess)) / peak
        result[chunk] = 255 * _power(light, 1 / 2.4)
    return result.reshape(rgb.shape)


def _mixed(weights: NDArray[Any], channels: NDArray[Any]) -> Any:
    # Unlike a matrix product, this starts no BLAS threads.
    return np.einsum("...c,cn->...n", weights, channels)


def _power(base: NDArray[Any], exponent: float) -> Any:
    # NumPy vectorises these two on more processors than `power`.
    return np.exp(np.log(np.maximum(base, _TINY)) * exponent)


def _pq_light(signal: NDArray[Any]) -> Any:
    root = _power(signal, 1 / 78.84375)
    ratio = (root - 0.8359375) / (18.8515625 - 18.6875 * root)
    # A floor of its own keeps the result clear of slow subnormal numbers.
    return _power(np.maximum(ratio, 1e-3), 1 / 0.1593017578125) * (_PQ_PEAK_NITS / _WHITE_NITS)


def _hlg_light(signal: NDArray[Any]) -> Any:
    upper = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    scene = np.where(signal <= 0.5, signal * signal / 3, upper)
    return scene * (_power(_mixed(_LUMINANCE, scene), 0.2) * (_HLG_PEAK_NITS / _WHITE_NITS))


def deinterlaced(plane: NDArray[Any], top: int, bottom: int) -> NDArray[Any]:
    """A copy of these rows of a `[rows, columns, components]` plane, without combing."""
    result = plane[top:bottom].copy()
    first = top | 1
    rows, last = np.arange(first, bottom, 2), len(plane) - 1
    if not len(rows):
        return result

    def neighbours(offset: int) -> NDArray[Any]:
        """Past the edge, the nearest row of the same field."""
        wanted = rows + offset
        wanted += 2 * (wanted < 0) - 2 * (wanted > last)
        return plane[wanted].reshape(len(rows), -1)

    far_above, above, own, below, far_below = map(neighbours, range(-2, 3))
    # OpenCV's arithmetic saturates, so a difference is 0 where it would be negative.
    minus = cv2.subtract
    brighter = np.minimum(
        minus(own, np.maximum(above, below)),
        np.maximum(minus(far_above, above), minus(far_below, below)),
    )
    darker = np.minimum(
        minus(np.minimum(above, below), own),
        np.maximum(minus(above, far_above), minus(below, far_below)),
    )
    reach = cv2.add(comb := np.maximum(brighter, darker), comb)
    mean = (above | below) - ((above ^ below) >> 1)
    rebuilt = np.minimum(np.maximum(mean, minus(own, reach)), cv2.add(own, reach))
    result[first - top :: 2] = rebuilt.reshape(len(rows), *plane.shape[1:])
    return result
