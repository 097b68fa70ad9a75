"""An engine that is plainly wrong is refused."""

import numpy as np
import pytest

import videoinfer as vi
from tests.support import networks
from tests.support.made_up import made_up
from videoinfer.engines.onnxruntime import OnnxRuntimeEngine
from videoinfer.models import loading


@pytest.fixture
def model(tmp_path):
    random = np.random.default_rng(0)
    output = np.vstack([random.uniform(8, 56, (4, 84)), random.random((2, 84))])
    return networks.save(
        networks.answering([output], metadata={"names": "['a', 'b']"}), tmp_path / "m.onnx"
    )


@pytest.fixture
def spoil(monkeypatch):
    """Makes the engines of those names ONNX Runtime with a fault."""

    def install(**faults):
        class Faulty(OnnxRuntimeEngine):
            def run(self, images, outputs, stream):
                super().run(images, outputs, stream)
                outputs[0].array[...] = faults[self.name](outputs[0].array)

        def create(name, network, options, device):
            engine = Faulty(network, options, device)
            engine.name = name
            return engine

        monkeypatch.setattr(loading.engines, "engine_candidates", lambda *_: list(faults))
        monkeypatch.setattr(loading.engines, "create_engine", create)

    return install


FAULTS = {
    "zeros": np.zeros_like,
    "one NaN": lambda output: np.where(output == output.max(), np.nan, output),
    "moved boxes": lambda output: output + np.array([9, 0, 0, 0, 0, 0])[:, None],
    "weak scores": lambda output: output * np.array([1, 1, 1, 1, 0.5, 0.5])[:, None],
    "swapped classes": lambda output: output[:, [0, 1, 2, 3, 5, 4]],
    "only the first row": lambda output: output * (np.arange(len(output)) == 0)[:, None, None],
}


@pytest.mark.parametrize("fault", FAULTS)
def test_refused_unless_overridden(model, spoil, fault):
    spoil(torch=FAULTS[fault])
    with pytest.raises(
        vi.ModelError, match=r"m\.onnx: the torch engine disagrees.*--skip-engine-check"
    ):
        vi.Model(model, device="cpu", batch_size=2)
    with vi.Model(model, device="cpu", batch_size=2, check_engine=False) as accepted:
        assert accepted.engine == "torch"


@pytest.mark.parametrize("task", "obb text depth dbnet heatmap simcc sigmoid_detr nms".split())
def test_a_task_allows_for_fp16_but_not_for_a_fault(tmp_path, spoil, task):
    path = networks.save(made_up(task), tmp_path / "m.onnx")
    spoil(tensorrt=np.zeros_like, torch=lambda output: output.astype(np.float16))
    with vi.Model(path, device="cpu") as loaded:
        assert loaded.engine == "torch"


def test_the_next_engine_steps_in_and_says_so(model, spoil, caplog):
    spoil(tensorrt=np.zeros_like, torch=lambda output: output.astype(np.float16)[..., ::-1])
    with vi.Model(model, device="cpu") as loaded:
        assert loaded.engine == "torch"
    assert "using torch in place of tensorrt" in caplog.text


def test_having_passed_once_excuses_no_later_fault(model, spoil):
    spoil(torch=lambda output: output)
    vi.Model(model, device="cpu").close()
    spoil(torch=FAULTS["weak scores"])
    for _ in range(2):
        with pytest.raises(vi.ModelError, match="disagrees"):
            vi.Model(model, device="cpu")
