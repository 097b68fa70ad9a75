from types import SimpleNamespace

from videoinfer.graph.batch import Request
from videoinfer.runtime.batcher import Batcher


def test_background_rows_leave_the_other_streams_to_frames_and_are_not_starved():
    batcher = Batcher(iter(range(1000)).__next__)

    def add(name, rows, **options):
        settings = SimpleNamespace(batch_timeout_seconds=None)
        model = SimpleNamespace(name=name, batch_key=name, batch_size=1, settings=settings)
        batcher.add(Request(model, (1, 1), range(rows), (), 0, None, **options))

    add("index", 3, is_background=True)
    add("detector", 2, is_live=True)
    batches = [batcher.take(), batcher.take()]
    batcher.done(batches[0])
    batches += [batcher.take() for _ in range(3)]
    taken = [request.model.name for [(request, *_)] in batches]
    assert taken == ["index", "detector", "index", "detector", "index"]
