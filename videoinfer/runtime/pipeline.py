"""`Pipeline`: sources in, results out."""

import atexit
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from ..config import RunConfig
from ..errors import SettingsError
from ..frames import UntaggedMatrix
from ..graph.branch import Branch
from ..graph.builder import Graph
from ..media.arrays import ArrayReader, frame_iterator
from ..media.decode.file_headers import HEADER_READERS
from ..results import Result
from ..sinks.base import OnEnd, SinkSource
from ..sources.discovery import (
    DiscoveredSources,
    Omissions,
    array_source,
    claim_names,
    given_sources,
    track_sources,
)
from ..sources.joining import arrange
from ..sources.names import Names
from ..sources.spec import Location, Pace, Params, SourceSpec, locate_source
from ..util.timezones import DEFAULT_TIMEZONE
from .array_source import FROM_HOST
from .core import PipelineCore
from .result_iterator import ResultIterator, Steps

GivenGraph = Graph | Callable[[Branch], object] | str | os.PathLike[str]


class Pipeline:
    """Runs a graph over sources. Iterate it, with `for` or `async for`, for results.

    They are in order within each source. Iteration ends when every source added so far has ended. A
    source that cannot be read is logged and marked in `summary`, and the others go on; any other
    failure closes the pipeline and is raised from the iteration. Files wait for a slow consumer,
    and lose nothing. Live sources drop frames and count them. Sources may be added and removed at
    any time, from any thread.

    Args:
        graph: What to run on each source: a `Graph`, its function, or the path of a Lua script.
        device: "auto", "cpu", "cuda[:N]" or "hip[:N]".
        engine: "auto", "onnxruntime[:PROVIDER]", "tensorrt", "torch" or "migraphx".
        decoder: "auto", "software", "nvdec", "vaapi[:NODE]" or "rocdecode".
        require_zero_copy: Refuse to copy pixels or tensors between the host and the GPU.
        fps: Process only the first frame in each 1/fps of a second.
        keyframes: Process only keyframes.
        rate: Frames a second of sources that state none, such as raw streams.
        clock: Give files their `wall_time`, by a `strptime` pattern in their paths or "metadata".
        timezone: Of those times that state none, such as "Europe/Berlin". By default UTC.
        join: Read the files or numbered stills of each folder as one source.
        open_sources: How many files are read at once; by default, enough to fill the decoders.
        untagged_matrix: "bt601" or "bt709", for video that names none; by default, by its size.
        out: The folder for the graph's videos and crops. Files of the same names are replaced.
        images: Give each result its frame, as `result.image`.
    """

    def __init__(
        self,
        graph: GivenGraph,
        *,
        device: str = "auto",
        engine: str = "auto",
        decoder: str = "auto",
        require_zero_copy: bool = False,
        fps: float | None = None,
        keyframes: bool = False,
        rate: float | None = None,
        clock: str | None = None,
        timezone: str | None = None,
        join: bool = False,
        open_sources: int | None = None,
        untagged_matrix: UntaggedMatrix | None = None,
        out: str | os.PathLike[str] | None = None,
        images: bool = False,
    ) -> None:
        out = None if out is None else Path(out).absolute()
        self._core = PipelineCore(as_graph(graph), RunConfig.from_arguments(locals()))
        self._naming = threading.Lock()
        self._names = Names()
        self._results: ResultIterator | None = None
        # Threads that are still inside a codec or an engine at exit would crash the interpreter.
        atexit.register(self.close)

    def add_source(
        self,
        source: Location | int,
        *,
        name: str | None = None,
        params: Params | None = None,
        pace: Pace | None = None,
    ) -> list[str]:
        """Add a video or image file, a folder of them, or a camera. Loads any models that are new.

        A camera is connected to in the background, and again whenever it is lost. A file's
        further video tracks of the same size become sources once its main track has been read.

        Args:
            source: The file, folder or URL, or a local camera's number or device.
            name: What its results call it; by default its own name, made distinct.
            params: What the graph sees as `stream.params`: text, numbers and booleans by name.
            pace: Play files at their own pace, as live sources: "once", or in a "loop".

        Returns:
            The name of each source that was added.
        """
        given = given_sources(source, name=name, params=params, pace=pace)
        alone = () if os.path.isdir(locate_source(source)) else {given[0].name}
        found = DiscoveredSources(given, Omissions(), alone)
        return self._add(arrange(found, self._core.config, HEADER_READERS))

    def add_frames(
        self,
        frames: Iterable[Any],
        *,
        name: str | None = None,
        params: Params | None = None,
        rate: float | None = None,
    ) -> str:
        """Add your own frames as one source, which is tracked and counted as a file is.

        The iterable is read on a thread of its own, only a few batches ahead of the results that
        you have taken, so it may block or be endless. Each frame is copied before the next is
        asked for. What it raises is raised from the iteration, after the earlier frames' results.

        Args:
            frames: Images as for `Model.commit`, or `(seconds, image)` pairs with rising times.
            name: What its results call it; by default "frames", made distinct.
            params: As for `add_source`.
            rate: Frames a second, which gives the times; by default the pipeline's, or else 25.

        Returns:
            The source's name.
        """
        core = self._core
        rate = core.config.rate if rate is None else replace(core.config, rate=rate).rate
        core.device.copies.allow("pixels", FROM_HOST)
        source = array_source(name, params)
        reader = ArrayReader(frame_iterator(frames), rate, core.sizes.batch_frames)
        return self._add([source], reader)[0]

    def _add(self, sources: Sequence[SourceSpec], reader: ArrayReader | None = None) -> list[str]:
        with self._naming:
            named = claim_names(sources, self._names)
            try:
                self._core.add(named, starts={named[0].name: reader} if reader else None)
            except BaseException:
                self._names.release(source.name for source in named)
                raise
        return [source.name for source in named]

    def remove_source(self, name: str) -> None:
        """Stop reading a source, and drop its frames in flight. Its name is free at once."""
        self._core.remove(name)
        self._names.release([name])

    def reconfigure(self, graph: GivenGraph) -> None:
        """Change the graph of every source, each between two of its frames.

        The new graph is checked and its models are loaded while the old one runs; if that raises,
        nothing has changed. Models, tracks and kept predictions that are the same in both carry on,
        and models that are no longer used are freed. Frames already read keep the old graph.
        """
        self._core.reconfigure(as_graph(graph))

    def __iter__(self) -> Iterator[Result]:
        # Not `yield from`, which would close it when an iteration is left early.
        for result in self._iterator():  # noqa: UP028
            yield result

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Result:
        return await anext(self._iterator())

    def _iterator(self) -> ResultIterator:
        """It is kept on the pipeline, so that an iteration left early can be taken up again."""
        if not (results := self._results) or results._has_ended():
            results = self._results = ResultIterator(self._steps())
        return results

    def _steps(self) -> Steps:
        try:
            yield from self._core.steps([OnEnd(self._add_video_tracks)], yields=True)
        except Exception:
            yield None
            # Not `close`, since the iterator must keep the exception for a wait that was cancelled.
            self._core.close()
            atexit.unregister(self.close)
            raise

    def _add_video_tracks(self, ended: SinkSource) -> None:
        was_removed = self._core.sources.get(ended.name) is not ended
        if not was_removed and (numbers := ended.stats().further_tracks):
            self._add(track_sources(ended.spec, numbers))

    def summary(self) -> dict[str, Any]:
        """The run so far, in the form of summary.json. It stays available after closing."""
        summary = self._core.summary()
        summary.timezone = self._core.config.timezone or DEFAULT_TIMEZONE
        return summary.to_dict()

    def close(self) -> None:
        """Stop reading, drop the frames in flight and free the models. Safe from any thread."""
        self._core.close()
        self._results = None
        atexit.unregister(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        import asyncio

        await asyncio.to_thread(self.close)


def as_graph(graph: GivenGraph) -> Graph:
    if isinstance(graph, Graph):
        return graph
    if isinstance(graph, str | os.PathLike) and Path(graph).suffix.lower() == ".lua":
        return Graph.from_lua(graph)
    if not callable(graph):
        raise SettingsError(
            "a graph is a vi.Graph, the path of a .lua file, or a function such as "
            f'lambda stream: stream.infer("yolov8n.onnx"), not {graph!r:.80}'
        )
    return Graph(graph)
