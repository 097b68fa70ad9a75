"""Weights in other files: where they may lie, and where not."""

import hashlib

import onnx
import pytest

from tests.support import networks
from videoinfer.engines.network import Network
from videoinfer.errors import ModelError


@pytest.fixture
def path(tmp_path):
    (folder := tmp_path / "export").mkdir()
    options = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    onnx.save(networks.convolutional(), folder / "model.onnx", **options)
    return folder / "model.onnx"


def digest_by_onnx(path):
    return hashlib.sha256(onnx.load(path).SerializeToString()).hexdigest()


def test_the_digest_is_that_of_the_model_as_onnx_loads_it(path):
    assert Network.load(path).digest == digest_by_onnx(path)


@pytest.mark.parametrize("shared", [False, True])
def test_links_of_the_hubs_cache_are_followed(path, tmp_path, shared):
    expected, repository = digest_by_onnx(path), tmp_path / "hub/models--org--repo"
    snapshot = repository / "snapshots/abc/onnx"
    for folder in (snapshot, repository / "blobs", tmp_path / "hub/blobs/ff"):
        folder.mkdir(parents=True)
    for number, name in enumerate(["model.onnx", "weights"]):
        blob = path.with_name(name).rename(repository / f"blobs/{number}")
        (snapshot / name).symlink_to(f"../../../blobs/{number}")
        if shared and name == "weights":
            blob.rename(tmp_path / "hub/blobs/ff/ff01")
            blob.symlink_to("../../blobs/ff/ff01")
    assert Network.load(snapshot / "model.onnx").digest == expected


def test_a_link_to_a_model_finds_the_weights_beside_the_model(path, tmp_path):
    (tmp_path / "current.onnx").symlink_to(path)
    assert Network.load(tmp_path / "current.onnx").digest == digest_by_onnx(path)


@pytest.mark.parametrize("location", ["../private", "{}/private", "link", "folder/private"])
def test_no_file_outside_its_folder_is_read(path, tmp_path, location):
    path.with_name("weights").rename(tmp_path / "private")
    path.with_name("link").symlink_to("../private")
    path.with_name("folder").symlink_to("..")
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location.format(tmp_path)
    path.write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match=r"not in its folder|out of its folder"):
        Network.load(path)


def test_missing_or_short_weights_are_named(path):
    weights = path.with_name("weights")
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(ModelError, match="weights is cut short"):
        Network.load(path)
    weights.unlink()
    with pytest.raises(ModelError, match="in weights, which must be beside it"):
        Network.load(path)


def test_a_functions_default_cannot_name_a_file_outside_either(path):
    model = onnx.load(path, load_external_data=False)
    default = onnx.helper.make_attribute("value", model.graph.initializer[0])
    default.t.external_data[0].value = "../private"
    model.functions.add(name="Weights", domain="own").attribute_proto.append(default)
    path.write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match="not in its folder"):
        Network.load(path)
