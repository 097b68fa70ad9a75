"""Run a pipeline inside a PyCUDA application, and launch its kernels on our frames and tensors.

Usage: pip install ".[nvidia,pycuda]" && python examples/with_pycuda.py [SOURCE [MODEL]]
"""

import sys
from pathlib import Path

import numpy as np
from pycuda import driver
from pycuda.compiler import SourceModule

import videoinfer as vi

SIDE = 64
KERNELS = """
// The mean of each row of an 8-bit luma plane.
__global__ void row_means(const unsigned char* luma, int pitch, int width, float* means) {
  int sum = 0;
  for (int x = threadIdx.x; x < width; x += blockDim.x) sum += luma[blockIdx.x * pitch + x];
  atomicAdd(means + blockIdx.x, (float)sum / width);
}

// The mean of each channel of each crop.
__global__ void channel_means(const float* crops, int area, float* means) {
  float sum = 0;
  for (int i = threadIdx.x; i < area; i += blockDim.x) sum += crops[blockIdx.x * area + i];
  atomicAdd(means + blockIdx.x, sum / area);
}
"""


def measure(source, model):
    """Yields each result with its brightness and its objects' colours, in the current context."""
    module = SourceModule(KERNELS)

    def means(kernel, count, *arguments):
        found = np.zeros(count, np.float32)
        if count:
            # PyCUDA takes the address of any argument that has __cuda_array_interface__.
            launch = module.get_function(kernel)
            launch(*arguments, driver.InOut(found), grid=(count, 1), block=(128, 1, 1))
        return found

    crop = vi.Preprocessor(SIDE, resize="stretch", scale=1, device="cuda")
    for result in vi.run(
        source, model=model, every=6, device="cuda", images=True, require_zero_copy=True
    ):
        luma = result.image.planes[0]
        height, width, _ = luma.shape
        rows = means("row_means", height, luma, np.int32(luma.strides[0]), np.int32(width))
        crops, _ = crop(result.image, boxes=result.objects.xyxy)
        count = 3 * len(result.objects)
        colours = means("channel_means", count, crops.on_device(), np.int32(SIDE * SIDE))
        yield result, rows.mean(), colours.reshape(-1, 3)


def main(source=Path(__file__).parent / "videos", model="detr-resnet-50"):
    import pycuda.autoprimaryctx  # noqa: F401

    for result, brightness, colours in measure(source, model):
        print(f"{result.source} {result.frame}: luma {brightness:.0f}")
        for label, colour in zip(result.objects.labels, colours, strict=True):
            print(f"  {label}: RGB {colour.round().tolist()}")


if __name__ == "__main__":
    main(*sys.argv[1:])
