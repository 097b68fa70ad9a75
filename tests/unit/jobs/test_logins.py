"""The coordinator's side of the limit on login attempts."""

from videoinfer.jobs.cluster.logins import LoginStep, LoginTurn, WorkerLogins
from videoinfer.media.decode.live.login import MAX_REFUSALS
from videoinfer.media.decode.live.packets import LiveTimeouts


def turns_after(worker, host, *steps):
    for step in steps:
        worker.note(LoginStep(f"rtsp://me:secret@{host}/live", LiveTimeouts(), step))
    return worker.turns()


def test_a_worker_that_has_gone_holds_neither_a_turn_nor_a_connection():
    first, second = WorkerLogins(), WorkerLogins()
    assert turns_after(first, "gone", "waiting") == [LoginTurn(0, True)]
    assert turns_after(second, "gone", "waiting") == []
    first.release()
    assert second.turns() == [LoginTurn(0, True)]

    # While one is connected, the password is not in doubt.
    turns_after(second, "gone", "connected")
    for _ in range(MAX_REFUSALS + 1):
        assert turns_after(first, "gone", "waiting") == [LoginTurn(0, True)]
        turns_after(first, "gone", "refused")
    second.release()
    assert turns_after(first, "gone", "waiting") == [LoginTurn(0, False)]
