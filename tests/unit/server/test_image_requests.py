import asyncio
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from videoinfer.server.errors import HttpError
from videoinfer.server.image_requests import ImageRequests


@pytest.mark.parametrize("cause", ["hang", "stop"])
def test_a_request_that_would_wait_for_ever_gets_503_and_frees_its_place(cause):
    link = SimpleNamespace(is_up=True, is_healthy=True, is_responsive=False)
    link.call, link.report = lambda *_: Future(), SimpleNamespace(spec_keys={"model": ["key"]})
    coordinator = SimpleNamespace(deaths=0)
    processes = SimpleNamespace(links=[link], coordinator=coordinator, is_stopped=False)
    requests = ImageRequests(SimpleNamespace(processes=processes))

    async def infer():
        with requests.admit("model") as request:
            await request.infer([], None)

    async def main():
        waiting = asyncio.create_task(infer())
        await asyncio.sleep(0)
        # A worker that is only slow to answer keeps its requests.
        requests.cancel_stuck()
        assert [answer.done() for answer in requests.unanswered] == [False]
        link.is_healthy, processes.is_stopped = cause != "hang", cause == "stop"
        requests.cancel_stuck()
        await asyncio.wait_for(waiting, 60)

    with pytest.raises(HttpError) as raised:
        asyncio.run(main())
    assert raised.value.status == 503 and not (requests.admitted or requests.unanswered)
