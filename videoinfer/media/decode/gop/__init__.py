"""Decodes H.264 and HEVC from keyframe to keyframe, to skip parts or decode them side by side.

Note [Parts change no result]: frames leave in the order in which one decoder would give
them, so nothing later can tell the difference. That order is foretold from the timestamps, and
each decoded frame is held against it. At the first surprise `Irregular` is raised, and the reader
goes on from its bookmark with one plain decoder.
"""

from .cutter import DecodeHints, GopSplitter
from .part import Irregular, Undecoded

__all__ = ["DecodeHints", "GopSplitter", "Irregular", "Undecoded"]
