"""What exporters write in and beside a model, and how the user's settings bear on it."""

import json

import numpy as np
import onnx
import pytest

import videoinfer as vi
from tests.support import exports, jobs, networks
from tests.support.exports import CONFIG, LABELS, PROCESSOR
from videoinfer.config import RunConfig
from videoinfer.devices.base import CpuDevice
from videoinfer.models.loading import load_model
from videoinfer.runtime.pool_sizes import PoolSizes
from videoinfer.runtime.store import ModelStore

WHITE = np.full((48, 64, 3), 255, np.uint8)
# What PROCESSOR makes of white.
LEVELS = np.array([1, 1.5, 4])
TIMM = {
    "architecture": "resnet18",
    "num_classes": 3,
    "num_features": 8,
    "label_names": list(LABELS.values()),
    "pretrained_cfg": {
        "input_size": [3, 32, 32],
        "test_input_size": [3, 48, 48],
        "crop_pct": 0.8,
        "test_crop_pct": 1.0,
        "mean": PROCESSOR["image_mean"],
        "std": PROCESSOR["image_std"],
    },
}


def described(path, **settings):
    device = CpuDevice()
    return load_model(vi.model(path, **settings), device, [device.stream()], "auto", 1).description


def commit(path, **settings):
    with vi.Model(path, device="cpu", **settings) as model:
        return model.commit(WHITE).result()


def answer(path, **settings):
    [attribute] = commit(path, **settings).attributes.values()
    return attribute


def best(logits, label="blüe"):
    return {"label": label, "score": pytest.approx(max(np.exp(logits)) / sum(np.exp(logits)), 1e-3)}


def config_of(model_type, architecture, **more):
    return CONFIG | {"model_type": model_type, "architectures": [architecture], **more}


def queries(classes, names=("logits", "pred_boxes")):
    """Of ten queries, the first finds class 1 in the middle."""
    logits = np.full((10, classes), -9.0)
    logits[0, 1] = 2
    return dict(zip(names, [logits, np.full((10, 4), 0.5)], strict=True))


@pytest.mark.parametrize("name", ["model.onnx", "onnx/model_fp16.onnx", "only.onnx"])
def test_an_export_of_transformers_needs_no_settings(tmp_path, name):
    assert answer(exports.write(tmp_path, exports.channel_means(), name=name)) == best(LEVELS)


def test_version_5_may_nest_the_image_processor(tmp_path):
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": PROCESSOR}))
    assert answer(exports.write(tmp_path, exports.channel_means(), processor=None)) == best(LEVELS)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_that_windows_has_saved(tmp_path, encoding):
    path = exports.write(tmp_path, exports.channel_means())
    for file in tmp_path.glob("*.json"):
        text = json.dumps(json.loads(file.read_bytes()), indent=2, ensure_ascii=False)
        file.write_text(text, encoding, newline="\r\n")
    assert answer(path) == best(LEVELS)


@pytest.mark.parametrize("size", [224, 224.0, {"shortest_edge": 224.0}])
def test_the_oldest_files_have_plain_sizes_and_no_processors_name(tmp_path, size):
    processor = PROCESSOR | {"image_processor_type": None, "size": size}
    found = described(exports.write(tmp_path, exports.channel_means(), processor=processor))
    assert found.sizes.default == (224, 224)
    assert (found.settings.resize, found.settings.crop_fraction) == ("center_crop", 0.875)


def test_a_fixed_size_wins_over_the_processors(tmp_path):
    assert described(exports.write(tmp_path, exports.channel_means(20))).sizes.default == (20, 20)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"mean": 0}, best([2, 2, 4])),
        ({"task": "classify", "mean": 0, "std": [1, 1, 0.5]}, best([1, 1, 2])),
        ({"names": ["a", "b", "c"]}, best(LEVELS, "c")),
        ({"task": "embed"}, {"embedding": pytest.approx(LEVELS / np.linalg.norm(LEVELS), 1e-3)}),
    ],
)
def test_the_users_settings_win_and_the_rest_still_applies(tmp_path, settings, expected):
    path = exports.write(tmp_path, exports.channel_means())
    assert answer(path, **settings) == expected
    path.with_suffix(".json").write_text(json.dumps(settings))
    assert answer(path) == expected


def test_raw_outputs_come_from_a_normalised_input(tmp_path):
    tensors = answer(exports.write(tmp_path, exports.channel_means()), task="raw")["tensors"]
    assert tensors["logits"] == pytest.approx(LEVELS, 1e-3)


def test_settings_that_describe_a_model_in_full_stand_alone(tmp_path, caplog):
    settings = {"task": "classify", "size": 32, "std": [1, 1, 0.5]}
    alone = networks.save(exports.channel_means(), tmp_path / "model.onnx")
    beside = exports.write(tmp_path / "export", exports.channel_means())
    assert answer(beside, **settings) == best([1, 1, 2], "2")
    assert described(beside, **settings).fingerprint == described(alone, **settings).fingerprint
    assert 'are not applied: {"interpolation": "pillow_bilinear", "mean"' in caplog.text


@pytest.mark.parametrize(
    ("more", "settings"),
    [
        ({"problem_type": "multi_label_classification"}, {"multi_label": True}),
        ({"problem_type": "regression"}, {"activation": "none"}),
    ],
)
def test_the_problem_type_sets_the_activation(tmp_path, more, settings):
    found = described(exports.write(tmp_path, exports.channel_means(), CONFIG | more)).settings
    assert {key: getattr(found, key) for key in settings} == settings


@pytest.mark.parametrize(("model_type", "score"), [("rt_detr", 0.881), ("detr", 1.0)])
def test_the_model_type_tells_a_softmax_from_a_sigmoid(tmp_path, model_type, score):
    outputs = queries(3 + (model_type == "detr"))
    if model_type == "detr":
        outputs["logits"][1:, -1] = 9
    config = config_of(model_type, "AnyForObjectDetection")
    objects = commit(exports.write(tmp_path, exports.answering(outputs), config)).objects
    assert list(objects.labels) == ["green"]
    assert objects.confidence[0] == pytest.approx(score, abs=1e-3)
    assert objects.xyxy[0] == pytest.approx([16, 12, 48, 36])


def test_a_detrs_short_side_follows_its_source(tmp_path):
    model = exports.answering(queries(3), "side")
    size = {"size": {"shortest_edge": 200, "longest_edge": 333}}
    processor = PROCESSOR | {"image_processor_type": "ConditionalDetrImageProcessor", **size}
    config = config_of("conditional_detr", "ConditionalDetrForObjectDetection")
    sizes = described(exports.write(tmp_path, model, config, processor)).sizes
    assert [sizes.fitting(810, 1080), sizes.fitting(1920, 1080)] == [(266, 200), (187, 333)]


@pytest.mark.parametrize(
    ("model_type", "hidden", "vector"),
    [
        ("dinov2", [[3, 4], [1, 0]], [0.6, 0.8]),
        ("swin", [[2, 8], [4, 0]], [0.6, 0.8]),
        ("resnet", [[[2, 4]], [[8, 0]]], [0.6, 0.8]),
    ],
)
def test_a_hidden_state_is_pooled_as_its_family_does(tmp_path, model_type, hidden, vector):
    model = exports.answering({"last_hidden_state": hidden})
    path = exports.write(tmp_path, model, config_of(model_type, "AnyModel", hidden_size=2))
    assert answer(path)["embedding"] == pytest.approx(vector)


def test_the_pooled_output_is_the_embedding_unless_another_is_named(tmp_path):
    outputs = {"last_hidden_state": np.ones((5, 2)), "other": [0, 1], "pooler_output": [1, 0]}
    path = exports.write(tmp_path, exports.answering(outputs), config_of("clip", "CLIPModel"))
    assert answer(path)["embedding"] == pytest.approx([1, 0])
    assert answer(path, output="other")["embedding"] == pytest.approx([0, 1])
    assert described(path).fingerprint != described(path, output="other").fingerprint
    with pytest.raises(vi.SettingsError, match="pooler_output"):
        described(path, output="pooled_output")


@pytest.mark.parametrize(
    ("config", "processor", "message", "remedy"),
    [
        (CONFIG, None, "no preprocessor_config.json.*Set mean and std", {"std": 1}),
        (CONFIG, PROCESSOR | {"resample": 1}, "Set interpolation", {"interpolation": "bilinear"}),
        (CONFIG, PROCESSOR | {"image_processor_type": "New"}, "Set resize", {"resize": "stretch"}),
        (config_of("vit", "ViTForCounting"), PROCESSOR, "no task reads", {"task": "classify"}),
        (CONFIG, PROCESSOR | {"image_std": "x"}, "image_std", {"task": "classify", "std": 1}),
    ],
)
def test_what_is_not_known_is_asked_for(tmp_path, config, processor, message, remedy):
    path = exports.write(tmp_path, exports.channel_means(32), config, processor)
    with pytest.raises(vi.SettingsError, match=message):
        described(path)
    assert described(path, **remedy).settings.task == "classify"


def test_a_damaged_config_is_named(tmp_path):
    path = exports.write(tmp_path, exports.channel_means())
    (tmp_path / "config.json").write_text(json.dumps(CONFIG)[:-1])
    with pytest.raises(vi.SettingsError, match=r"config\.json is not valid JSON"):
        described(path)


@pytest.mark.parametrize(
    ("config", "image", "names"),
    [
        ({"port": 80}, "pixel_values", ["model.onnx"]),
        ([], "pixel_values", ["model.onnx"]),
        (CONFIG, "input", ["model.onnx"]),
        (CONFIG, "pixel_values", ["age.onnx", "colour.onnx"]),
        (CONFIG | {"id2label": {"0": "a", "1": "b"}}, "pixel_values", ["model.onnx"]),
        (config_of("detr", "DetrForObjectDetection"), "pixel_values", ["model.onnx"]),
        (TIMM | {"num_classes": 5}, "input", ["model.onnx"]),
        (TIMM | {"pretrained_cfg": {"input_size": [3, 64, 64]}}, "input", ["model.onnx"]),
    ],
)
def test_another_models_config_is_not_believed(tmp_path, config, image, names):
    for name in names:
        path = exports.write(tmp_path, exports.channel_means(32, image=image), config, name=name)
    with pytest.raises(vi.SettingsError, match="nothing says how its input is normalised"):
        described(path, task="classify")


@pytest.mark.parametrize("text", ["{", json.dumps(TIMM), json.dumps(CONFIG)])
@pytest.mark.parametrize("has_metadata", [True, False])
def test_a_yolo_pays_no_heed_to_a_config(tmp_path, text, has_metadata):
    model = networks.shapes_detector()
    if not has_metadata:
        del model.metadata_props[:]
    path = networks.save(model, tmp_path / "model.onnx")
    before = described(path, head="yolov8")
    (tmp_path / "config.json").write_text(text)
    after = described(path, head="yolov8")
    assert (after.settings, after.fingerprint) == (before.settings, before.fingerprint)


@pytest.mark.parametrize(("side", "size", "kept"), [("side", 32, 0.8), (32, 32, 0.8), (48, 48, 1)])
def test_timms_config_gives_its_transform(tmp_path, side, size, kept):
    path = exports.write(tmp_path, exports.channel_means(side, image="x"), TIMM, None)
    assert answer(path) == best(LEVELS)
    found = described(path)
    assert (found.sizes.default, found.settings.crop_fraction) == ((size, size), kept)
    assert found.settings.interpolation == "pillow_bicubic"


@pytest.mark.parametrize(
    ("length", "architecture", "task"),
    [
        (8, "resnet18", "embed"),
        (512, "resnet18", "classify"),
        (512, "vit_base_patch16_clip_224", "embed"),
    ],
)
def test_a_timm_model_without_a_classifier_embeds(tmp_path, length, architecture, task):
    model = exports.answering({"output": np.ones(length)}, image="x")
    config = TIMM | {"architecture": architecture, "num_classes": 512, "label_names": None}
    assert described(exports.write(tmp_path, model, config, None)).settings.task == task


def test_rf_detrs_metadata(tmp_path):
    def save(**more):
        said = {"task": "detect", "means": [0.1] * 3, "stds": [0.2] * 3, "num_classes": 2}
        metadata = {"rfdetr_inference": json.dumps(said | more)}
        outputs = dict(reversed(queries(3, ("labels", "dets")).items()))
        model = exports.answering(outputs, image="input", metadata=metadata)
        return networks.save(model, tmp_path / "net.onnx")

    path = save(class_id_to_name={"0": "cat", "1": "dog"})
    objects, settings = commit(path).objects, described(path).settings
    assert (list(objects.labels), objects.confidence[0]) == (["dog"], pytest.approx(0.881, 1e-3))
    assert (settings.mean, settings.std) == ((0.1,) * 3, (0.2,) * 3)
    with pytest.raises(vi.SettingsError, match="channel_order"):
        described(save(channel_order="BGR"))


def recogniser(**options):
    """Reads its second character, and then its first. Class 0 is the blank, and 3 a space."""
    return exports.answering({"steps": np.eye(4)[[2, 2, 0, 1]]}, 48, image="x", **options)


def test_paddleocrs_characters_in_the_metadata(tmp_path):
    model = recogniser(metadata={"character": "a\r\n\u2028\r\n"})
    assert described(networks.save(model, tmp_path / "rec.onnx")).settings.task == "text"
    model = recogniser(metadata={"character": "a\n字\n"})
    assert answer(networks.save(model, tmp_path / "rec.onnx"))["text"] == "字a"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_paddleocrs_inference_yml(tmp_path, encoding):
    text = "PostProcess:\n  name: CTCLabelDecode\n  character_dict:\n  - 1\n  - y\n"
    (tmp_path / "inference.yml").write_text(text, encoding)
    assert answer(networks.save(recogniser(), tmp_path / "inference.onnx"))["text"] == "y1"


def test_a_reload_notices_new_weights_and_a_new_config(tmp_path):
    def save(gains):
        (tmp_path / "weights").unlink(missing_ok=True)
        options = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
        onnx.save(exports.channel_means(gains=gains), tmp_path / "new", **options)

    path, device = exports.write(tmp_path, exports.channel_means()), CpuDevice()
    save([1, 1, 1])
    (tmp_path / "new").replace(path)
    store, spec = ModelStore(device, RunConfig(), PoolSizes.for_device(device)), vi.model(path)
    try:
        first = store.load([spec])[spec]
        assert store.load([spec])[spec] is first
        save([9, 1, 1])
        second = store.load([spec])[spec]
        assert second.description.digest != first.description.digest
        assert second.engine is not first.engine
        assert answer(path) == best([9, 1.5, 4], "red")
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(PROCESSOR | {"size": 16}))
        assert store.load([spec])[spec].description.sizes.default == (16, 16)
    finally:
        store.close(discard=True)


@pytest.mark.parametrize(
    ("file", "values", "resumes"),
    [
        ("config.json", CONFIG | {"transformers_version": "5.0.0"}, True),
        ("config.json", CONFIG | {"id2label": LABELS | {"0": "crimson"}}, False),
        ("preprocessor_config.json", PROCESSOR | {"image_mean": 0.5}, False),
        ("preprocessor_config.json", PROCESSOR | {"size": 16}, False),
    ],
)
def test_a_job_does_not_resume_under_another_config(tmp_path, videos, file, values, resumes):
    path = exports.write(tmp_path, exports.channel_means())
    arguments = "run", videos.folder / "gate/c.MKV", "--model", path, "--out", tmp_path / "out"
    assert jobs.command(*arguments, "--device", "cpu").exit_code == 0
    (tmp_path / file).write_text(json.dumps(values))
    again = jobs.command(*arguments, "--device", "cpu")
    assert (again.exit_code == 0, "another model" in again.output) == (resumes, not resumes)


@pytest.mark.parametrize(
    ("size", "resize"),
    [
        ({"max_height": 32, "max_width": 32}, "letterbox_top_left"),
        ({"height": 32, "width": 32}, "stretch"),
    ],
)
def test_an_rtdetr_may_have_been_trained_with_padding(tmp_path, size, resize):
    processor = {"size": size, "do_pad": True, "pad_size": {"height": 32, "width": 32}}
    config = config_of("rt_detr", "RTDetrForObjectDetection")
    path = exports.write(tmp_path, exports.answering(queries(3)), config, processor)
    settings = described(path).settings
    assert (settings.resize, settings.fill) == (resize, None if resize == "stretch" else 0)


def test_labels_may_be_numbers(tmp_path):
    config = CONFIG | {"id2label": {0: 10, 1: 20, 2: 30}}
    assert answer(exports.write(tmp_path, exports.channel_means(), config)) == best(LEVELS, "30")


def test_an_error_says_why_a_config_was_not_used(tmp_path):
    def refusal(model, config=CONFIG, **options):
        with pytest.raises(vi.ModelError, match=r"config\.json is not used") as caught:
            described(exports.write(tmp_path, model, config, **options))
        return str(caught.value)

    assert "named input," in refusal(exports.channel_means(image="input"))
    assert "logits [?, 3]" in refusal(exports.channel_means(), CONFIG | {"id2label": {0: "a"}})
    assert "another input size" in refusal(exports.channel_means(64), TIMM)
    assert "a folder of its own" in refusal(exports.channel_means(), name="best.onnx")
