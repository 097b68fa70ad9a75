"""Decode and preprocess with videoinfer, and run a classifier yourself.

Usage: python examples/own_model.py classifier.onnx [SOURCE [DEVICE]]
"""

import sys
from pathlib import Path

import onnxruntime

import videoinfer as vi


def main(model, source=Path(__file__).parent / "videos", device="auto"):
    session = onnxruntime.InferenceSession(model)
    [image] = session.get_inputs()
    size = [side if isinstance(side, int) else 224 for side in image.shape[2:]]
    prepare = vi.Preprocessor(size, resize="center_crop", device=device)
    # This model runs on the host, so the kernel writes there. For PyTorch on the GPU, leave `out`
    # out and take torch.from_dlpack(batch.on_device()).
    batch = vi.Buffer((1, 3, *size), kind="mapped", device=device)
    for result in vi.run(source, model=None, every=6, images=True, device=device):
        prepare(result.image, out=batch)
        scores = session.run(None, {image.name: batch.on_host()})[0]
        print(f"{result.source} {result.frame}: class {scores.argmax()}")


if __name__ == "__main__":
    main(*sys.argv[1:])
