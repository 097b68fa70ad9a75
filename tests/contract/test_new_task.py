"""A new task is one class and one line in the table."""

import numpy as np
import pytest

import videoinfer as vi
from videoinfer.models.settings import TASKS, Settings
from videoinfer.models.tasks.base import Task


class PeakTask(Task):
    """Answers with the places of the first output's largest values."""

    uses = ("top_k",)

    def __init__(self, probe):
        self.settings = probe.settings.over(Settings(resize="stretch", top_k=1))

    def read(self, rows, outputs, size):
        order = np.argsort(-outputs[0][: len(rows)], axis=1)
        return [{"peaks": places} for places in order[:, : self.settings.top_k].tolist()]

    def launch(self, batch):
        output = batch.outputs[0]
        staged = batch.stream.pinned("peaks", (len(batch.rows), *output.shape[1:]), output.dtype)
        batch.stream.download(output, staged, "results")
        return lambda: self.read(batch.rows, [staged], batch.size)


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setitem(TASKS, "peak", f"{__name__}:PeakTask")


def test_it_runs(each_device, colour_model):
    with vi.Model(colour_model, task="peak", top_k=2, **each_device) as model:
        result = model.commit(np.full((48, 48, 3), (30, 220, 90), np.uint8)).result()
    assert result.attributes["colour"] == {"peaks": [1, 2]}


def test_settings_are_checked_against_it(colour_model):
    with pytest.raises(vi.SettingsError, match=r"task cannot be 'peek': choose from .*, peak"):
        vi.model(colour_model, task="peek")
    with pytest.raises(vi.SettingsError, match="task 'peak' has no use for confidence"):
        vi.Model(colour_model, device="cpu", task="peak", confidence=0.5)
