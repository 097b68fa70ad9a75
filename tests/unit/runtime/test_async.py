"""`async for` over `vi.run` and `Pipeline`."""

import asyncio
import itertools
import queue
import socket
import threading

import pytest

import videoinfer as vi
from tests.support.clips import Clip
from tests.support.waiting import wait_for
from videoinfer.runtime.core import PipelineCore
from videoinfer.runtime.result_iterator import ResultIterator

FRAME = Clip(size=(96, 64)).shown(0)


def threads():
    return [thread for thread in threading.enumerate() if "videoinfer" in thread.name]


@pytest.fixture
def options(shapes_model):
    yield {"graph": lambda stream: stream.infer(shapes_model), "device": "cpu"}
    wait_for(lambda: not threads())


async def timed_out(results):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(anext(results), 0.02)


def test_the_loop_neither_waits_nor_hands_over_results_that_are_there(videos, options, monkeypatch):
    on_loop, hops, on_thread = [], [], ResultIterator._on_thread
    monkeypatch.setattr(ResultIterator, "_on_thread", lambda *a: hops.append(1) or on_thread(*a))

    def watch(name, would_wait=lambda core: True):
        def watched(core, *arguments, original=getattr(PipelineCore, name)):  # noqa: B008
            if threading.current_thread() is threading.main_thread() and would_wait(core):
                on_loop.append(name)
            return original(core, *arguments)

        monkeypatch.setattr(PipelineCore, name, watched)

    for name in ("compile", "_finish", "close"):
        watch(name)
    watch("take", lambda core: not core.waiting_deliveries)

    async def main():
        found = []
        async for result in vi.run(videos.folder / "a.mp4", **options):
            found.append((result, len(hops)))
            await asyncio.sleep(0.005)
        return found

    results, hops_so_far = zip(*asyncio.run(main()), strict=True)
    videos.clips["a.mp4"].check(list(results))
    assert not on_loop and len(set(hops_so_far)) < len(results) / 2


def test_other_tasks_get_turns_while_results_are_waiting():
    async def main():
        other = None
        async for _ in ResultIterator(object() for _ in itertools.count()):
            other = other or asyncio.create_task(asyncio.sleep(0))
            if other.done():
                return True

    assert asyncio.run(main())


def test_timeouts_lose_no_result_and_no_error(options):
    frames = queue.SimpleQueue()

    async def main():
        async with vi.Pipeline(**options) as pipeline:
            pipeline.add_frames(frames.get() for _ in range(5))
            for number in range(4):
                await timed_out(pipeline)
                frames.put(FRAME)
                await asyncio.sleep(0.03)
                result = next(iter(pipeline)) if number % 2 else await anext(pipeline)
                assert result.frame == number
            await timed_out(pipeline)
            frames.put(1.5)
            await asyncio.sleep(0.2)
            with pytest.raises(vi.SettingsError, match="frame 4"):
                await anext(pipeline)

    asyncio.run(main())


def test_a_pipeline_goes_on_after_a_break_and_reads_little_ahead(options):
    taken = itertools.count()

    async def main():
        async with vi.Pipeline(**options) as pipeline:
            name = pipeline.add_frames(FRAME for _ in taken)
            for number in range(3):
                async for result in pipeline:
                    assert result.frame == number
                    break
            await asyncio.sleep(0.2)
            assert pipeline.summary()["sources"][name]["processed"] == 3
            assert next(taken) < 100
            pipeline.remove_source(name)
            pipeline.add_frames([FRAME], name="late")
            assert [result.source async for result in pipeline] == ["late"]

    asyncio.run(main())


@pytest.mark.parametrize("how", ["cancel", "timeout", "close"])
def test_a_silent_camera_is_let_go(options, how):
    async def consume(results):
        async for _ in results:
            pytest.fail("it has sent nothing")

    async def main(camera):
        url, loop = f"rtsp://127.0.0.1:{camera.getsockname()[1]}/a", asyncio.get_running_loop()

        async def watch():
            async for _ in vi.run(url, **options):
                pytest.fail("it has sent nothing")

        results = vi.run(url, **options)
        task = asyncio.create_task(consume(results) if how == "close" else watch())
        with (await loop.sock_accept(camera))[0]:
            if how == "close":
                await results.aclose()
                await task
            elif how == "timeout":
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(task, 0.01)
            else:
                task.cancel()
            while any("inference" in thread.name for thread in threads()):
                await asyncio.sleep(0.01)

    with socket.create_server(("127.0.0.1", 0)) as camera:
        camera.setblocking(False)
        asyncio.run(asyncio.wait_for(main(camera), 60))


def test_one_result_a_break_and_an_error(options):
    async def main():
        assert (await anext(vi.run(FRAME, **options))).frame == 0
        async for _ in vi.run(itertools.repeat(FRAME), **options):
            break
        with pytest.raises(vi.SourceError, match="found no video"):
            async with vi.run("missing.mp4", **options) as results:
                await anext(results)

    asyncio.run(main())


def test_commit_can_be_awaited(shapes_model):
    async def main(model):
        queued = await asyncio.to_thread(model.commit, Clip().shown(0))
        return await asyncio.gather(queued, model.commit(Clip().shown(1)))

    with vi.Model(shapes_model, device="cpu") as model:
        assert [len(result.objects) for result in asyncio.run(main(model))] == [2, 2]
