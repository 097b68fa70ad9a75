// Pictures of any size and format to one batch of model input, in a single pass.
#include "colour.cuh"

// One thread for each input pixel; blockIdx.z is the row. Output channel c is
// pixel * gains[c] + gains[3 + c], as [3, height, width], or with `focus` as YOLOv5's
// [12, height / 2, width / 2]. A `filter_radius` of 0 is plain bilinear sampling.
template <bool Effects>
__device__ inline void write_input(const Roi* rows, Value* input, const float* gains, int width,
                                   int height, float fill, int bgr, int focus, int filter_radius) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x;
  const int y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x >= width || y >= height) return;
  const Roi& row = rows[blockIdx.z];
  // So that a CUDA graph with the plain kernel can follow a launch of the other.
  if (!Effects && row.effects) return;

  float rgb[3] = {fill, fill, fill};
  if (x >= row.content[0] && y >= row.content[1] && x < row.content[2] && y < row.content[3]) {
    rgb_at<Effects>(row, x + 0.5f, y + 0.5f, filter_radius, rgb);
  }

  int plane_size = width * height;
  Value* target = input + (long long)blockIdx.z * 3 * plane_size;
  if (focus) {
    plane_size /= 4;
    target += ((y & 1) + 2 * (x & 1)) * 3 * plane_size + (y / 2) * (width / 2) + x / 2;
  } else {
    target += y * width + x;
  }
#pragma unroll
  for (int c = 0; c < 3; ++c) {
    target[c * plane_size] = to_value((bgr ? rgb[2 - c] : rgb[c]) * gains[c] + gains[3 + c]);
  }
}

extern "C" __global__ void preprocess(
    const Roi* __restrict__ rows, Value* __restrict__ input, const float* __restrict__ gains,
    int width, int height, float fill, int bgr, int focus, int filter_radius) {
  write_input<false>(rows, input, gains, width, height, fill, bgr, focus, filter_radius);
}

extern "C" __global__ void preprocess_with_effects(
    const Roi* __restrict__ rows, Value* __restrict__ input, const float* __restrict__ gains,
    int width, int height, float fill, int bgr, int focus, int filter_radius) {
  write_input<true>(rows, input, gains, width, height, fill, bgr, focus, filter_radius);
}
