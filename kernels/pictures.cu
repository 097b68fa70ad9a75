// Views of pictures that are not for a model: RGB bytes, and cells of brightness.
#include "sampling.cuh"

// One thread for each pixel of one row's region, which it writes as [height, width, 3].
extern "C" __global__ void rgb_bytes(const Row* __restrict__ rows, unsigned char* __restrict__ rgb,
                                     int width, int height) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x;
  const int y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x >= width || y >= height) return;
  const Row& row = rows[0];
  float stored[3];
#pragma unroll
  for (int c = 0; c < 3; ++c) stored[c] = sample_at(row, c, x + 0.5f, y + 0.5f);
#pragma unroll
  for (int c = 0; c < 3; ++c) {
    const float* mix = row.to_rgb + 4 * c;
    const float level = mix[0] * stored[0] + mix[1] * stored[1] + mix[2] * stored[2] + mix[3];
    rgb[((long long)y * width + x) * 3 + c] = (unsigned char)clamp_to(level + 0.5f, 0.0f, 255.0f);
  }
}

// One thread for each cell of a grid over the stored picture; blockIdx.z is the row. The sums are
// whole numbers, so that every device gives the same.
extern "C" __global__ void cell_sums(const Row* __restrict__ rows, unsigned* __restrict__ sums,
                                     int columns, int lines, int component) {
  const int column = blockIdx.x * blockDim.x + threadIdx.x;
  const int line = blockIdx.y * blockDim.y + threadIdx.y;
  if (column >= columns || line >= lines) return;
  const Row& row = rows[blockIdx.z];
  const int width = row.stored_bounds[2], height = row.stored_bounds[3];
  const int left = column * width / columns, right = (column + 1) * width / columns;
  const int top = line * height / lines, bottom = (line + 1) * height / lines;
  unsigned sum = 0;
  for (int y = top; y < bottom; ++y) {
    for (int x = left; x < right; ++x) sum += (unsigned)level_at(row, address_of(row, component, x, y));
  }
  sums[(blockIdx.z * lines + line) * columns + column] = sum;
}
