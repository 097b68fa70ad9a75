// Pictures of any size and format to one batch of model input, in a single pass.
#include "sampling.cuh"

// Pillow's filters: a triangle of radius 1, or its cubic of radius 2.
__device__ inline float filter_weight(float distance, int radius) {
  const float d = fabsf(distance);
  if (radius == 1) return fmaxf(1.0f - d, 0.0f);
  if (d < 1.0f) return (1.5f * d - 2.5f) * d * d + 1.0f;
  return d < 2.0f ? -0.5f * (((d - 5.0f) * d + 8.0f) * d - 4.0f) : 0.0f;
}

// As Pillow resizes: the filter widens with the reduction, and is cut off at the bounds.
__device__ inline void sample_antialiased(const Row& row, float x, float y, int radius,
                                          float* stored) {
  const float reach_x = fmaxf(fabsf(row.to_stored[0]) + fabsf(row.to_stored[1]), 1.0f);
  const float reach_y = fmaxf(fabsf(row.to_stored[3]) + fabsf(row.to_stored[4]), 1.0f);
  const int* bounds = row.stored_bounds;
  const int left = (int)clamp_to(x - radius * reach_x + 0.5f, bounds[0], bounds[2] - 1);
  const int right = (int)clamp_to(x + radius * reach_x + 0.5f, left + 1, bounds[2]);
  const int top = (int)clamp_to(y - radius * reach_y + 0.5f, bounds[1], bounds[3] - 1);
  const int bottom = (int)clamp_to(y + radius * reach_y + 0.5f, top + 1, bounds[3]);
  float sums[3] = {0.0f, 0.0f, 0.0f}, total = 0.0f;
  for (int j = top; j < bottom; ++j) {
    const float row_weight = filter_weight((j + 0.5f - y) / reach_y, radius);
    for (int i = left; i < right; ++i) {
      const float weight = row_weight * filter_weight((i + 0.5f - x) / reach_x, radius);
      total += weight;
#pragma unroll
      for (int c = 0; c < 3; ++c) {
        const int shift_x = c ? row.chroma_shift[0] : 0, shift_y = c ? row.chroma_shift[1] : 0;
        sums[c] += weight * level_at(row, address_of(row, c, i >> shift_x, j >> shift_y));
      }
    }
  }
#pragma unroll
  for (int c = 0; c < 3; ++c) stored[c] = sums[c] / total;
}

// One thread for each input pixel; blockIdx.z is the row. Output channel c is
// pixel * gains[c] + gains[3 + c], as [3, height, width], or with `focus` as YOLOv5's
// [12, height / 2, width / 2]. A `filter_radius` of 0 is plain bilinear sampling.
extern "C" __global__ void preprocess(const Row* __restrict__ rows, Value* __restrict__ input,
                                      const float* __restrict__ gains, int width, int height,
                                      float fill, int bgr, int focus, int filter_radius) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x;
  const int y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x >= width || y >= height) return;
  const Row& row = rows[blockIdx.z];

  float rgb[3] = {fill, fill, fill};
  if (x >= row.content[0] && y >= row.content[1] && x < row.content[2] && y < row.content[3]) {
    const float* warp = row.to_stored;
    const float stored_x = warp[0] * (x + 0.5f) + warp[1] * (y + 0.5f) + warp[2];
    const float stored_y = warp[3] * (x + 0.5f) + warp[4] * (y + 0.5f) + warp[5];
    float stored[3];
    if (filter_radius) {
      sample_antialiased(row, stored_x, stored_y, filter_radius, stored);
    } else {
#pragma unroll
      for (int c = 0; c < 3; ++c) stored[c] = sample(row, c, stored_x, stored_y);
    }
#pragma unroll
    for (int c = 0; c < 3; ++c) {
      const float* mix = row.to_rgb + 4 * c;
      const float level = mix[0] * stored[0] + mix[1] * stored[1] + mix[2] * stored[2] + mix[3];
      rgb[c] = clamp_to(level, 0.0f, 255.0f);
    }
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
