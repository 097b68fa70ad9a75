"""A bar of how far a run has come, for terminals and notebooks."""

import atexit
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from rich.console import Console
from rich.live import Live
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

from .threads import start_thread

# The share that is done, if there is an end, and the frames so far. Safe from any thread.
GetProgress = Callable[[], tuple[float | None, int]]
_REFRESH_SECONDS = 0.5


@contextmanager
def progress_bar(progress: GetProgress, console: Console, *, transient: bool) -> Iterator[None]:
    """Redrawn from a thread of its own, so that a run spends nothing on it for each frame.

    A file or a pipe gets only its last state, and nothing if it is `transient`.
    """
    if transient and not console.is_terminal:
        yield
        return
    columns = BarColumn(), TaskProgressColumn(), "{task.description}", TimeRemainingColumn()
    bar, started = Progress(*columns), time.monotonic()
    task = bar.add_task("", total=None if progress()[0] is None else 1)

    def redraw() -> Progress:
        share, frames = progress()
        rate = frames / max(time.monotonic() - started, 1e-3)
        bar.update(task, completed=share or 0, description=f"{frames:,} frames, {rate:,.1f}/s")
        return bar

    with ExitStack() as shown:
        if console.is_jupyter:
            shown.enter_context(_in_notebook(redraw))
        else:
            if not console.is_terminal:
                shown.callback(console.line)
            live = Live(
                get_renderable=redraw,
                console=console,
                refresh_per_second=1 / _REFRESH_SECONDS,
                transient=transient,
                # What is printed then appears above the bar. What goes to a file must stay there.
                redirect_stdout=sys.stdout.isatty(),
            )
            shown.enter_context(live)
        # A run that is never closed would leave the terminal without its cursor.
        shown.callback(atexit.unregister, atexit.register(shown.close))
        yield


@contextmanager
def _in_notebook(redraw: Callable[[], Progress]) -> Iterator[None]:
    """rich's own `Live` would need ipywidgets."""
    from IPython.display import display

    output = display(redraw(), display_id=True)  # type: ignore[no-untyped-call]
    done = threading.Event()

    def refresh() -> None:
        while not done.wait(_REFRESH_SECONDS):
            output.update(redraw())

    thread = start_thread("progress", refresh)
    try:
        yield
    finally:
        done.set()
        thread.join()
        output.update(redraw())
