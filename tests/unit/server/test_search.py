"""What the search routes say when there is nothing to search."""

from types import SimpleNamespace

import pytest

from videoinfer.config import RunConfig
from videoinfer.sinks.index.store import IndexStore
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
        service = SimpleNamespace(
            index=index, is_indexing=is_indexing, reads=pool, config=RunConfig()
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
