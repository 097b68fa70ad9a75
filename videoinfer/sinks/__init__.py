"""Where results go. `base` has the interface."""

from typing import Any

from .base import SourceSink
from .clips import ClipSink
from .crops import CropSink
from .index.sink import IndexSink
from .publish import PublishSink
from .video import VideoSink

# The sinks that are verbs, in the order in which they get a batch.
SINKS: list[type[SourceSink[Any]]] = [
    CropSink,
    ClipSink,
    IndexSink,
    VideoSink,
    PublishSink,
]
