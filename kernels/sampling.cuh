// Reads the samples of a picture in any layout.
#include "common.cuh"

__device__ inline const unsigned char* address_of(const Row& row, int component, int x, int y) {
  const int plane = row.component_plane[component];
  return row.planes[plane] + (long long)y * row.pitches[plane] + x * row.component_step[component] +
         row.component_offset[component];
}

__device__ inline float level_at(const Row& row, const unsigned char* at) {
  return row.sample_bytes == 1 ? *at : *(const unsigned short*)at;
}

// Bilinear sample of one component at a stored position, repeating the edge of the bounds.
__device__ inline float sample(const Row& row, int component, float x, float y) {
  const int shift_x = component ? row.chroma_shift[0] : 0;
  const int shift_y = component ? row.chroma_shift[1] : 0;
  const int last_x = (row.stored_bounds[2] - 1) >> shift_x;
  const int last_y = (row.stored_bounds[3] - 1) >> shift_y;
  x = clamp_to(x / (1 << shift_x) - 0.5f, row.stored_bounds[0] >> shift_x, last_x);
  y = clamp_to(y / (1 << shift_y) - 0.5f, row.stored_bounds[1] >> shift_y, last_y);

  const int left = (int)x, top = (int)y;
  const unsigned char* corner = address_of(row, component, left, top);
  const int across = left < last_x ? row.component_step[component] : 0;
  const int down = top < last_y ? row.pitches[row.component_plane[component]] : 0;
  const float values[4] = {level_at(row, corner), level_at(row, corner + across),
                           level_at(row, corner + down), level_at(row, corner + down + across)};
  const float upper = values[0] + (values[1] - values[0]) * (x - left);
  const float lower = values[2] + (values[3] - values[2]) * (x - left);
  return upper + (lower - upper) * (y - top);
}

// Likewise at a position of the output.
__device__ inline float sample_at(const Row& row, int component, float x, float y) {
  const float* warp = row.to_stored;
  return sample(row, component, warp[0] * x + warp[1] * y + warp[2],
                warp[3] * x + warp[4] * y + warp[5]);
}
