// A picture of any layout, turn and colours to upright NV12. Plain NV12 does not need it.
#include "sampling.cuh"

#define BLACK_LUMA 16
#define NO_CHROMA 128

__device__ inline unsigned char mixed(const float* mix, float a, float b, float c) {
  return (unsigned char)rintf(clamp_to(mix[0] * a + mix[1] * b + mix[2] * c + mix[3], 0.0f, 255.0f));
}

// One thread for each 2x2 pixels. The picture fills the even area from (left, top) to
// (right, bottom), where `to_stored` starts, and `to_rgb` leads to the canvas's Y, Cb and Cr.
// Subsampled chroma is read once, at the block's centre, so that 4:2:0 passes through unblurred.
extern "C" __global__ void convert_picture(const Row* __restrict__ rows,
                                           unsigned char* __restrict__ canvas, int left, int top,
                                           int right, int bottom, int width, int height) {
  const int x = 2 * (blockIdx.x * blockDim.x + threadIdx.x);
  const int y = 2 * (blockIdx.y * blockDim.y + threadIdx.y);
  if (x >= width || y >= height) return;
  const Row& row = rows[0];
  unsigned char* luma = canvas + y * width + x;
  unsigned char* chroma = canvas + (height + y / 2) * width + x;
  if (x < left || x >= right || y < top || y >= bottom) {
    luma[0] = luma[1] = luma[width] = luma[width + 1] = BLACK_LUMA;
    chroma[0] = chroma[1] = NO_CHROMA;
    return;
  }

  const bool subsampled = row.chroma_shift[0] > 0;
  float stored[3], sums[3] = {0.0f, 0.0f, 0.0f};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float u = x - left + i % 2 + 0.5f, v = y - top + i / 2 + 0.5f;
    stored[0] = sample_at(row, 0, u, v);
    if (i == 0 || !subsampled) {
      const float to_centre = subsampled ? 0.5f : 0.0f;
      stored[1] = sample_at(row, 1, u + to_centre, v + to_centre);
      stored[2] = sample_at(row, 2, u + to_centre, v + to_centre);
    }
    luma[i / 2 * width + i % 2] = mixed(row.to_rgb, stored[0], stored[1], stored[2]);
#pragma unroll
    for (int c = 0; c < 3; ++c) sums[c] += stored[c];
  }
  chroma[0] = mixed(row.to_rgb + 4, sums[0] / 4, sums[1] / 4, sums[2] / 4);
  chroma[1] = mixed(row.to_rgb + 8, sums[0] / 4, sums[1] / 4, sums[2] / 4);
}
