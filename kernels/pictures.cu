// Views of pictures that are not for a model: RGB bytes, and cells of brightness.
#include "colour.cuh"

// One thread for each pixel of one row's region, which it writes as [height, width, 3].
template <bool Effects>
__device__ inline void write_rgb(const Roi& row, unsigned char* rgb, int width, int height) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x;
  const int y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x >= width || y >= height) return;
  float levels[3];
  rgb_at<Effects>(row, x + 0.5f, y + 0.5f, 0, levels);
#pragma unroll
  for (int c = 0; c < 3; ++c) {
    rgb[((long long)y * width + x) * 3 + c] = (unsigned char)(levels[c] + 0.5f);
  }
}

extern "C" __global__ void rgb_bytes(
    const Roi* __restrict__ rows, unsigned char* __restrict__ rgb, int width, int height) {
  write_rgb<false>(rows[0], rgb, width, height);
}

extern "C" __global__ void rgb_bytes_with_effects(
    const Roi* __restrict__ rows, unsigned char* __restrict__ rgb, int width, int height) {
  write_rgb<true>(rows[0], rgb, width, height);
}

// One thread for each cell of a grid over the stored bounds; blockIdx.z is the row. The sums are
// whole numbers, so that every device gives the same.
extern "C" __global__ void cell_sums(const Roi* __restrict__ rows, unsigned* __restrict__ sums,
                                     int columns, int lines, int component) {
  const int column = blockIdx.x * blockDim.x + threadIdx.x;
  const int line = blockIdx.y * blockDim.y + threadIdx.y;
  if (column >= columns || line >= lines) return;
  const Roi& row = rows[blockIdx.z];
  const int x0 = row.stored_bounds[0], width = row.stored_bounds[2] - x0;
  const int y0 = row.stored_bounds[1], height = row.stored_bounds[3] - y0;
  const int left = x0 + column * width / columns, right = x0 + (column + 1) * width / columns;
  const int top = y0 + line * height / lines, bottom = y0 + (line + 1) * height / lines;
  unsigned sum = 0;
  for (int y = top; y < bottom; ++y) {
    for (int x = left; x < right; ++x) sum += (unsigned)level_at(row, address_of(row, component, x, y));
  }
  sums[(blockIdx.z * lines + line) * columns + column] = sum;
}
