"""Moved."""

from .video_reader import MIN_FRAMES_TO_SHARE as MIN_FRAMES_TO_SHARE  # fmt: skip  # SHIM
