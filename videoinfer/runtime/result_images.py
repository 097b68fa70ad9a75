"""The frames that results carry with `images=True`."""

from msgspec.structs import replace

from ..frames import Converter, Image
from ..graph.batch import FrameBatch
from ..graph.plan import ExecutionPlan
from ..overlay import DrawOptions
from ..overlay.regions import ANYWHERE
from ..overlay.still import StillOverlay
from ..sinks.video import VideoSink


def result_images(batch: FrameBatch, plan: ExecutionPlan, converter: Converter) -> list[Image]:
    """Each is drawn as in the graph's first video, and covers what any of its videos does."""
    videos, pictures = plan.outputs.get(VideoSink), batch.decoded_pictures
    options = replace(videos[0].draw, pixelate=plan.pixelation.labels) if videos else DrawOptions()
    regions = batch.regions or [ANYWHERE] * len(pictures)
    return [
        Image(pictures[at], converter, StillOverlay(options, regions[at], batch.totals, index))
        for index, at in enumerate(batch.places)
    ]
