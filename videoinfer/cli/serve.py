"""`videoinfer serve`."""

import logging
import os
import sys
from contextlib import ExitStack, closing
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from ..errors import SettingsError
from . import choices
from .common import Signals, reporting
from .display import loading_progress

if TYPE_CHECKING:
    from ..jobs.head_start import HeadStart
    from ..server.service import Service

log = logging.getLogger(__name__)

_EXTRA_MODULES = "fastapi", "prometheus_client", "uvicorn"


@choices.with_pipeline_flags
def serve(
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Any but loopback needs a token.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="P", help="0 takes any free one.")
    ] = 8000,
    token: Annotated[
        str | None,
        typer.Option(envvar="VIDEOINFER_TOKEN", metavar="TEXT", help="What clients must send."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Folder for results and the source list.")
    ] = None,
    files: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Let clients add the files below this.")
    ] = None,
    pace: Annotated[
        Literal["once", "loop"], typer.Option(help="How files are played, at their own pace.")
    ] = "loop",
    workers: Annotated[
        int | None,
        typer.Option(metavar="N", help="Processes, replaced if they die. Default: by the cameras."),
    ] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Ray cluster, or on `auto`.")
    ] = None,
    **flags: Any,
) -> None:
    """Run models over cameras that come and go, with an HTTP API and a web page.

    Exit status: 0 when it is stopped, 1 if the pipeline fails, 2 if it cannot start.
    """
    flags |= locals()
    with Signals() as signals, ExitStack() as stack:
        with reporting(exit_status=2), loading_progress(animated=True):
            if not all(map(find_spec, _EXTRA_MODULES)):
                raise SettingsError("to serve, install videoinfer with its [server] extra")
            if files and not os.path.isdir(files):
                raise SettingsError(f"--files takes a folder, and {files} is none")

            from ..jobs.head_start import HeadStart
            from ..server.listening import checked_token, listen

            token = checked_token(token)
            listener = stack.enter_context(listen(host, port, has_token=bool(token)))
            with closing(HeadStart()) as head_start:
                service = _launched_service(flags, head_start, stack)

                # Only now, so that it is imported while the workers start.
                from ..server.web import Web

                service.start()
        status = 1
        try:
            with reporting(exit_status=1), loading_progress(animated=False):
                signals.call(service.stop)
                with closing(Web(service, listener, token)) as web:
                    log.info("Serving on %s", web.url)
                    service.finish()
            status = 0
        finally:
            signals.leave_soon(status, has_plugins=bool(flags["plugin"]))


def _launched_service(
    flags: dict[str, Any], head_start: "HeadStart", stack: ExitStack
) -> "Service":
    """Imports are here, so that --help answers at once. See also Note [A head start]."""
    from ..server.list_watcher import ListWatcher

    out, files, plugins = flags["out"], flags["files"], flags["plugin"] or ()
    given = ListWatcher(flags["sources"] or (), flags["source_list"], out, flags["pace"])
    # A plugin may yet change the environment that the driver and the workers see.
    if not plugins and flags["ray"] is None:
        # A folder that exists may have any number of stored sources.
        count = sys.maxsize if out and os.path.isdir(out) else len(given.typed + given.listed)
        head_start.begin(flags["device"], flags["engine"], flags["workers"], count)

    from ..config import RunConfig
    from ..jobs.process import allow_many_descriptors
    from ..server.reloading import GraphFiles
    from ..server.service import Service
    from ..server.stored_sources import StateDir

    config = RunConfig.from_arguments(flags)
    # The flags travel to workers, which have no use for the token.
    make_graph = partial(choices.chosen_graph, flags | {"token": None, "flags": None})
    graph_files = GraphFiles(make_graph, flags["graph"], plugins)
    version = graph_files.read()
    state_dir = stack.enter_context(closing(StateDir(out))) if out else None
    allow_many_descriptors()
    folder = files and Path(os.path.normpath(files.absolute()))
    service = Service(
        config, graph_files, version, given, state_dir, head_start, files=folder, pace=flags["pace"]
    )
    return stack.enter_context(closing(service))
