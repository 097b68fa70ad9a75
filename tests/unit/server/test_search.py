"""The search routes when there is nothing to search, and the end of their process."""

import signal
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import pytest

from videoinfer.retrieval.searcher import Searcher
from videoinfer.sinks.index.store import IndexStore
from videoinfer.util.process import start_helper
from videoinfer.util.threads import executor

pytest.importorskip("httpx")
pytest.importorskip("fastapi")


def answer(route, index, is_indexing):
    from fastapi import FastAPI
    from fastapi.testclient import TestClient

    from videoinfer.server.errors import HttpError
    from videoinfer.server.http import error_response
    from videoinfer.server.search import search_routes

    with executor("test", 1) as pool:
        searches = SimpleNamespace(
            submit=lambda ask: pool.submit(ask, Searcher(index.path.parents[1]))
        )
        service = SimpleNamespace(
            index=index, is_indexing=is_indexing, reads=pool, searches=searches
        )
        app = FastAPI(exception_handlers={HttpError: lambda _, e: error_response(e.status, str(e))})
        app.include_router(search_routes(service, None))
        response = TestClient(app).request(*route.split())
    return response.status_code, response.json()


@pytest.mark.parametrize("route", ["GET /search?q=a", "POST /search"])
def test_without_a_folder_an_index_or_the_extra(route, tmp_path, monkeypatch):
    with IndexStore(tmp_path) as index:
        for own, cause in [(None, "no output folder"), (index, "indexes nothing")]:
            status, content = answer(route, own, False)
            assert status == 409 and cause in content["detail"] and "--index" in content["detail"]
        assert answer(route, index, True) == (200, {"hits": []})
        monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
        status, content = answer(route, index, True)
        assert status == 409 and "[search]" in content["detail"]
    assert not any(tmp_path.iterdir())


def test_a_process_that_hangs_is_ended(tmp_path, monkeypatch):
    from videoinfer.server import search_process
    from videoinfer.server.errors import HttpError

    def stopped(serve):
        process, connection = start_helper(serve)
        process.send_signal(signal.SIGSTOP)
        return process, connection

    monkeypatch.setattr(search_process, "start_helper", stopped)
    monkeypatch.setattr(search_process, "_TIMEOUT_SECONDS", 0.1)
    # More than the connection holds.
    question = partial(search_process.find_hits, text=None, like=bytes(10**7), options={})
    searches = search_process.SearchProcess(tmp_path)
    with closing(searches), pytest.raises(HttpError, match="took too long"):
        searches.submit(question).result()


def test_the_process_ends_with_the_server_in_the_middle_of_a_search(tmp_path):
    from videoinfer.server.search_process import _serve

    process, connection = start_helper(_serve)
    with connection:
        connection.send((tmp_path, hang))
    try:
        process.wait(60)
    finally:
        process.kill()


def hang(searcher):
    signal.pause()
