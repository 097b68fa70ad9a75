"""Progress while models load."""

import io
import logging
from types import SimpleNamespace

from rich.console import Console

from videoinfer.cli import display
from videoinfer.cli.common import reporting
from videoinfer.util.progress import PROGRESS

log = logging.getLogger("videoinfer.runtime.store")


def test_without_a_terminal_only_a_long_load_gets_a_line_now_and_then(monkeypatch, capsys):
    with reporting(exit_status=2), display.loading_progress(animated=True):
        for second in (*range(3), *range(100, 112)):
            monkeypatch.setattr(display, "time", SimpleNamespace(monotonic=lambda s=second: s))
            log.log(PROGRESS, "at %d", second)
        log.info("a notice")
    assert capsys.readouterr().err.splitlines() == ["at 105", "at 110", "a notice"]


def test_a_terminal_shows_the_latest_in_place(monkeypatch):
    screen = io.StringIO()
    monkeypatch.setattr(display, "messages", Console(file=screen, force_terminal=True, _environ={}))
    with display.loading_progress(animated=True):
        log.log(PROGRESS, "Loading models: 3 of 96")
    assert "Loading models: 3 of 96" in screen.getvalue()
    assert screen.getvalue().endswith("\x1b[2K"), "the line was not erased"
