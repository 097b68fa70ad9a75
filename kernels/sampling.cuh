// Reads the samples of a picture in any layout.
#include "common.cuh"

__device__ inline const unsigned char* address_of(const Roi& row, int component, int x, int y) {
  const int plane = row.component_plane[component];
  return row.planes[plane] + (long long)y * row.pitches[plane] + x * row.component_step[component] +
         row.component_offset[component];
}

__device__ inline float level_at(const Roi& row, const unsigned char* at) {
  return row.sample_bytes == 1 ? *at : *(const unsigned short*)at;
}

// The top field is kept. A sample of the other moves towards the mean of those above and below it,
// by up to twice the depth of the zigzag that four rows make there. Edges and thin lines make none,
// so what is still, or was never interlaced, keeps its detail.
__device__ inline float deinterlaced_level(const Roi& row, int component, int x, int y) {
  const unsigned char* at = address_of(row, component, x, y);
  const float own = level_at(row, at);
  if (!(row.effects & INTERLACED && y & 1)) return own;

  // Past the edge, the nearest row of the same field.
  const int last = (row.stored_size[1] - 1) >> (component ? row.chroma_shift[1] : 0);
  const int pitch = row.pitches[row.component_plane[component]];
  const float above = level_at(row, at - pitch);
  const float below = level_at(row, y < last ? at + pitch : at - pitch);
  const float upper_step = level_at(row, y > 1 ? at - 2 * pitch : at) - above;
  const float lower_step = level_at(row, y < last - 1 ? at + 2 * pitch : at) - below;
  const float brighter = fminf(own - fmaxf(above, below), fmaxf(upper_step, lower_step));
  const float darker = fminf(fminf(above, below) - own, -fminf(upper_step, lower_step));
  const float reach = 2.0f * fmaxf(fmaxf(brighter, darker), 0.0f);
  return clamp_to(ceilf((above + below) / 2.0f), own - reach, own + reach);
}

// Bilinear sample of one component at a stored position, repeating the edge of the bounds.
template <bool Effects>
__device__ inline float sample(const Roi& row, int component, float x, float y) {
  const int shift_x = component ? row.chroma_shift[0] : 0;
  const int shift_y = component ? row.chroma_shift[1] : 0;
  const int last_x = (row.stored_bounds[2] - 1) >> shift_x;
  const int last_y = (row.stored_bounds[3] - 1) >> shift_y;
  x = clamp_to(x / (1 << shift_x) - 0.5f, row.stored_bounds[0] >> shift_x, last_x);
  y = clamp_to(y / (1 << shift_y) - 0.5f, row.stored_bounds[1] >> shift_y, last_y);

  const int left = (int)x, top = (int)y;
  float values[4];
  if (Effects) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int column = left + (i % 2 && left < last_x), line = top + (i / 2 && top < last_y);
      values[i] = deinterlaced_level(row, component, column, line);
    }
  } else {
    const unsigned char* corner = address_of(row, component, left, top);
    const int across = left < last_x ? row.component_step[component] : 0;
    const int down = top < last_y ? row.pitches[row.component_plane[component]] : 0;
    values[0] = level_at(row, corner);
    values[1] = level_at(row, corner + across);
    values[2] = level_at(row, corner + down);
    values[3] = level_at(row, corner + down + across);
  }
  const float upper = values[0] + (values[1] - values[0]) * (x - left);
  const float lower = values[2] + (values[3] - values[2]) * (x - left);
  return upper + (lower - upper) * (y - top);
}

// Likewise at a position of the output.
template <bool Effects>
__device__ inline float sample_at(const Roi& row, int component, float x, float y) {
  const float* warp = row.to_stored;
  return sample<Effects>(row, component, warp[0] * x + warp[1] * y + warp[2],
                         warp[3] * x + warp[4] * y + warp[5]);
}

// Pillow's filters: a triangle of radius 1, or its cubic of radius 2.
__device__ inline float filter_weight(float distance, int radius) {
  const float d = fabsf(distance);
  if (radius == 1) return fmaxf(1.0f - d, 0.0f);
  if (d < 1.0f) return (1.5f * d - 2.5f) * d * d + 1.0f;
  return d < 2.0f ? -0.5f * (((d - 5.0f) * d + 8.0f) * d - 4.0f) : 0.0f;
}

// As Pillow resizes: the filter widens with the reduction, and is cut off at the bounds.
template <bool Effects>
__device__ inline void sample_antialiased(const Roi& row, float x, float y, int radius,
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
        const int column = i >> (c ? row.chroma_shift[0] : 0);
        const int line = j >> (c ? row.chroma_shift[1] : 0);
        sums[c] += weight * (Effects ? deinterlaced_level(row, c, column, line)
                                     : level_at(row, address_of(row, c, column, line)));
      }
    }
  }
#pragma unroll
  for (int c = 0; c < 3; ++c) stored[c] = sums[c] / total;
}
