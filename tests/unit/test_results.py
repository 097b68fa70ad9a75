"""Every column of `Objects` survives selecting, joining and each kind of output."""

import dataclasses
import json

import numpy as np
import pytest

from tests.support.records import answers, make_records
from videoinfer.results import COLUMNS, Objects, join_objects, mask_from_window
from videoinfer.sinks.jsonl import encode_lines


@pytest.fixture
def batch():
    batch = make_records(objects=2)
    batch.objects = dataclasses.replace(
        batch.objects,
        tracker_id=np.array([4, 5]),
        predicted=np.array([True, True]),
        parent=np.array([1, 0]),
        keypoints=np.ones((2, 3, 3), np.float32),
        masks=answers(*[mask_from_window(np.ones((1, 1), bool), 0, 0, (4, 4))] * 2),
        obb=np.ones((2, 5), np.float32),
        speed_kmh=np.array([0, 50], np.float32),
        attributes={"colour": answers({"label": "red"}, {"label": "blue"})},
        dwell_seconds={"yard": np.ones(2, np.float32)},
    )
    return batch


def test_the_table_has_every_field():
    assert COLUMNS.keys() == {field.name for field in dataclasses.fields(Objects)}


def test_columns_are_selected_and_joined_with_what_lacks_them(batch):
    [full] = map(json.loads, encode_lines(batch).splitlines())
    [plain] = map(json.loads, encode_lines(make_records(objects=1)).splitlines())
    assert list(full["objects"][1]) == ["id", *(column.key for column in COLUMNS.values())]
    batch.objects = join_objects([make_records(objects=1).objects, batch.objects[1]])
    assert json.loads(encode_lines(batch))["objects"] == [plain["objects"][0], full["objects"][1]]


def test_tables_have_every_column():
    schema = pytest.importorskip("videoinfer.sinks.parquet").SCHEMA
    assert {column.key for column in COLUMNS.values()} - set(schema.names) == {"box"}
