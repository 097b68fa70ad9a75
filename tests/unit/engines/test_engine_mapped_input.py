"""On a GPU, ONNX Runtime reads its input where the preprocessing kernel wrote it."""

import pytest

import videoinfer as vi
from videoinfer.devices.gpu import GpuStream
from videoinfer.engines.onnxruntime import SessionEngine

pytestmark = pytest.mark.parametrize(
    "backend",
    ["emulated-onnxruntime", "emulated-openvino", "gpu-onnxruntime", "gpu-openvino"],
    indirect=True,
)


def test_no_tensor_is_copied_to_the_host(backend, videos, shapes_model, monkeypatch):
    mapped, read = set(), []
    map_memory, run_on_host = GpuStream.mapped, SessionEngine._run_on_host

    def note_mapped(*arguments):
        tensor = map_memory(*arguments)
        mapped.add(tensor.host.ctypes.data)
        return tensor

    def note_read(engine, images, outputs):
        read.append(images.ctypes.data)
        run_on_host(engine, images, outputs)

    monkeypatch.setattr(GpuStream, "mapped", note_mapped)
    monkeypatch.setattr(SessionEngine, "_run_on_host", note_read)
    model = vi.model(shapes_model, batch_size=3)
    with vi.Pipeline(vi.Graph(lambda stream: stream.infer(model)), **backend) as pipeline:
        read.clear()
        pipeline.add_source(videos.folder / "gate/b.mp4")
        pipeline.add_source(videos.folder / "gate/c.MKV")
        results = list(pipeline)
    for name in ("b.mp4", "c.MKV"):
        videos.clips[f"gate/{name}"].check([item for item in results if item.source == name])
    # The reference's test runs, on the CPU's memory, come before the first on the GPU's.
    in_place = [address in mapped for address in read]
    assert in_place[-1] and in_place == sorted(in_place)
    copies = pipeline.summary()["copies"]
    assert copies["tensors_to_host"]["count"] == copies["pixels_to_host"]["count"] == 0
    assert copies["tensors_to_device"]["count"] > 0


def test_zero_copy_refuses_it(backend, videos, shapes_model):
    with pytest.raises(vi.DeviceError, match="zero copy is required, but the onnxruntime engine"):
        list(vi.run(videos.folder, model=shapes_model, require_zero_copy=True, **backend))
