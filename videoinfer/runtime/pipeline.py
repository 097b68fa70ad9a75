"""`Pipeline` and `run`: sources in, results out."""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Generator, Iterable, Iterator
from typing import Any, Self

from ..devices import open_device
from ..errors import SettingsError, SourceError
from ..graph.builder import Graph
from ..media.discovery import Location, Names, Source, find_sources, local_path, printable
from ..models import settings
from ..models.hub import DEFAULT_MODEL
from ..results import Result
from .scheduler import Scheduler
from .source import Delivery


class Pipeline:
    """Runs a graph over sources. Iterate it for results, which are in order within each source.

    Iteration ends when every source added so far has ended. A source that cannot be read is
    logged and marked in `summary`, and the others go on; any other failure closes the pipeline and
    is raised from the iteration. Reading waits for a slow consumer, and loses nothing.

    Args:
        graph: What to run on each source.
        device: "auto", "cpu", "cuda" or "cuda:N".
        engine: "auto", "onnxruntime", "tensorrt" or "torch".
        require_zero_copy: Refuse to copy pixels or tensors between the host and the GPU.
    """

    def __init__(
        self,
        graph: Graph,
        *,
        device: str = "auto",
        engine: str = "auto",
        require_zero_copy: bool = False,
    ) -> None:
        if not isinstance(graph, Graph):
            raise SettingsError(
                f"a pipeline takes a Graph, such as vi.Graph(lambda s: s.infer({graph!r}))"
            )
        opened = open_device(device, require_zero_copy=require_zero_copy)
        self._scheduler = Scheduler(graph, opened, engine)
        self._naming = threading.Lock()
        self._names = Names()
        self._delivery: Delivery | None = None
        self._position = 0
        # Threads that are still inside a codec or an engine at exit would crash the interpreter.
        atexit.register(self.close)

    def add_source(self, source: Location, *, name: str | None = None) -> None:
        """Add a video or image file, or a folder of them. Loads any models that are new.

        Args:
            source: The file or folder.
            name: For a file, what its results call it; by default its own name, made distinct.
        """
        path = local_path(source)
        if name is None:
            self._add(
                find_sources([path]) if path.is_dir() else [Source(printable(path.name), path)]
            )
            return
        if path.is_dir() or not isinstance(name, str) or not name:
            raise SettingsError(f"name must be text, and for one file; got {name!r} for {path}")
        self._scheduler.add(Source(name, path))
        with self._naming:
            self._names.claim(name)

    def _add(self, sources: Iterable[Source]) -> None:
        for source in sources:
            with self._naming:
                name = self._names.claim(source.name)
            self._scheduler.add(Source(name, source.path))

    def __iter__(self) -> Iterator[Result]:
        # The place is kept on the pipeline, so that a loop left early can be taken up again.
        while delivery := self._delivery or self._scheduler.take():
            self._delivery = delivery
            if self._position < len(delivery.results):
                self._position += 1
                delivery.source.processed += 1
                yield delivery.results[self._position - 1]
            else:
                self._delivery, self._position = None, 0
                self._scheduler.acknowledge(delivery)

    def summary(self) -> dict[str, Any]:
        """The run so far, in the form of summary.json. It stays available after closing."""
        return self._scheduler.summary()

    def close(self) -> None:
        """Stop reading, drop the frames in flight and free the models. Safe from any thread."""
        self._scheduler.close()
        self._delivery = None
        atexit.unregister(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def run(
    source: Location | Iterable[Location],
    *,
    model: settings.ModelSpec | Location = DEFAULT_MODEL,
    every: int = 1,
    confidence: float | None = None,
    labels: Iterable[str] | None = None,
    device: str = "auto",
    engine: str = "auto",
    require_zero_copy: bool = False,
) -> Generator[Result, None, None]:
    """Run one model over files and folders, yielding results in order within each source.

    Work starts with the iteration, and stops when the generator ends or is dropped. A file that
    cannot be read is logged and the others go on.

    Args:
        source: A video or image file, a folder that is searched recursively, or a list of these.
        model: A model's file or name, or `vi.model(...)` for further settings.
        every: Process the frames whose number is a multiple of this.
        confidence: Keep the objects that score above this.
        labels: Keep only these classes.
        device: As for `Pipeline`.
        engine: As for `Pipeline`.
        require_zero_copy: As for `Pipeline`.

    Raises:
        SourceError: If there is no source, or none could be read.
    """
    spec = settings.model(model, confidence=confidence, labels=labels)
    sources = find_sources([source] if isinstance(source, str | os.PathLike) else source)
    graph = Graph(lambda stream: stream.infer(spec, every=every))
    with Pipeline(
        graph, device=device, engine=engine, require_zero_copy=require_zero_copy
    ) as pipeline:
        pipeline._add(sources)
        yield from pipeline
        reports = list(pipeline.summary()["sources"].values())
    if all(report["status"] == "failed" for report in reports):
        raise SourceError(f"no source could be read. {reports[0]['message']}")
