"""Pinhole cameras above flat ground, and the boxes in which they see things that move on it."""

from dataclasses import dataclass

import numpy as np

CAR, PERSON = (1.8, 1.5), (0.6, 1.7)


@dataclass(frozen=True)
class PinholeCamera:
    """It stands over 0, 0 and looks along y. Lengths are metres, and angles degrees."""

    height: float
    pitch: float
    focal_pixels: float
    yaw: float = 0
    roll: float = 0
    size: tuple[int, int] = (1280, 720)

    def project(self, ground):
        """Their pixels, and how many pixels a metre takes there."""
        pitch, yaw, roll = np.radians([self.pitch, self.yaw, self.roll])
        x, y = np.transpose(ground)
        x, y = x * np.cos(yaw) - y * np.sin(yaw), x * np.sin(yaw) + y * np.cos(yaw)
        down = self.height * np.cos(pitch) - y * np.sin(pitch)
        scale = self.focal_pixels / (y * np.cos(pitch) + self.height * np.sin(pitch))
        turned = (x + 1j * down) * np.exp(1j * roll) * scale
        return np.column_stack([turned.real, turned.imag]) + np.divide(self.size, 2), scale

    def calibration(self, metres):
        """The options of `speed`."""
        return {"points": (self.project(metres)[0] / self.size).tolist(), "metres": metres}

    def boxes(self, ground, sides=CAR):
        """Of a thing whose box stands on each of these points."""
        feet, scale = self.project(ground)
        return np.tile(feet, 2) + scale[:, None] * [-sides[0] / 2, -sides[1], sides[0] / 2, 0]


def journey(start, end, kmh, fps):
    """Where it is in each frame."""
    way = np.subtract(end, start)
    return start + np.arange(0, 1, kmh / 3.6 / fps / np.hypot(*way))[:, None] * way


def jittered(boxes, share, seed=0, memory=0.0):
    """Each side moves by this share of the box's, and keeps `memory` of its last error."""
    errors = np.random.default_rng(seed).normal(0, share, boxes.shape)
    for frame in range(1, len(errors)):
        errors[frame] = memory * errors[frame - 1] + np.sqrt(1 - memory**2) * errors[frame]
    return boxes + errors * np.tile(boxes[:, 2:] - boxes[:, :2], 2)
