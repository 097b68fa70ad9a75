from videoinfer.server.links import WorkerLink
from videoinfer.server.reports import ShardReport
from videoinfer.server.sse import SseHub
from videoinfer.stats import RunSummary


def test_a_report_that_was_overtaken_replaces_none():
    link = WorkerLink(0, SseHub(), ())
    earlier, later = (ShardReport(RunSummary(sources={}), number) for number in (1, 2))
    link.note(later)
    link.note(earlier)
    assert link.report is later and link.last_report is later
