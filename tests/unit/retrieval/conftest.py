import numpy as np
import pytest
from PIL import Image

import videoinfer as vi
from tests.support import words
from videoinfer.sinks.index.entry import IndexEntry, IndexModel
from videoinfer.sinks.index.store import IndexStore


def painted(paint, height=40, width=40):
    return np.full((height, width, 3), words.PAINTS[paint], np.uint8)


def described(path, **settings):
    with vi.Model(path, device="cpu", **settings) as model:
        results = {own: model.commit(painted(own)).result() for own in words.PAINTS}
    vectors = {own: result.attributes[path.stem]["embedding"] for own, result in results.items()}
    stored = IndexModel(
        fingerprint=model.fingerprint,
        name=path.stem,
        length=words.LENGTH,
        file=str(path),
        settings=settings,
    )
    return stored, vectors


@pytest.fixture(scope="session")
def painters(tmp_path_factory):
    """Three models with their vector for each paint. Two have text towers."""
    folder = tmp_path_factory.mktemp("painters")
    wordless = words.write_model(folder, "wordless")
    wordless.with_suffix(".text.onnx").unlink()
    return {
        "words": described(words.write_model(folder)),
        "newer": described(words.write_model(folder, "newer"), resize="center_crop"),
        "wordless": described(wordless, resize="letterbox"),
    }


@pytest.fixture
def add(tmp_path, painters):
    """Puts a track of one paint, or with any vector, into the index of `tmp_path`."""

    def put(track_id, paint, model="words", *, start=0.0, end=1.0, clock=None, **fields):
        stored, vectors = painters[model] if isinstance(model, str) else model
        source = fields.setdefault("source", "a.mp4")
        name = f"{stored.name}-{source}-{track_id}-{start}"
        defaults = {"label": "thing", "quality": 0.5, "box": (0, 0, 40, 40), "file": None}
        entry = IndexEntry(
            id=name,
            track_id=track_id,
            start=start,
            end=end,
            wall_start=clock and clock + start,
            wall_end=clock and clock + end,
            frame=0,
            time=start,
            thumbnail=f"{name}.jpg",
            is_live=False,
            last_frame=0,
            **defaults | fields,
        )
        if isinstance(paint, str):
            Image.fromarray(painted(paint)).save(tmp_path / entry.thumbnail)
        vector = vectors[paint] if isinstance(paint, str) else paint
        store.put(stored, [entry], np.array([vector], np.float32))
        store.flush()
        return name

    with IndexStore(tmp_path) as store:
        yield put
