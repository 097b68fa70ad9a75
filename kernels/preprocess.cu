// Pictures of any size and format to one batch of model input, in a single pass.
#include "common.cuh"

// Bilinear sample of one component at a stored position, repeating the edge of the bounds.
__device__ inline float sample(const Row& row, int component, float x, float y) {
  const int shift_x = component ? row.chroma_shift[0] : 0;
  const int shift_y = component ? row.chroma_shift[1] : 0;
  const int last_x = (row.stored_bounds[2] - 1) >> shift_x;
  const int last_y = (row.stored_bounds[3] - 1) >> shift_y;
  x = clamp_to(x / (1 << shift_x) - 0.5f, row.stored_bounds[0] >> shift_x, last_x);
  y = clamp_to(y / (1 << shift_y) - 0.5f, row.stored_bounds[1] >> shift_y, last_y);

  const int left = (int)x, top = (int)y;
  const int plane = row.component_plane[component];
  const int step = row.component_step[component];
  const int pitch = row.pitches[plane];
  const unsigned char* corner = row.planes[plane] + (long long)top * pitch + left * step +
                                row.component_offset[component];
  const int across = left < last_x ? step : 0;
  const int down = top < last_y ? pitch : 0;
  const int offsets[4] = {0, across, down, down + across};

  float values[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const unsigned char* at = corner + offsets[i];
    values[i] = row.sample_bytes == 1 ? *at : *(const unsigned short*)at;
  }
  const float upper = values[0] + (values[1] - values[0]) * (x - left);
  const float lower = values[2] + (values[3] - values[2]) * (x - left);
  return upper + (lower - upper) * (y - top);
}

// One thread for each input pixel; blockIdx.z is the row. Output channel c is
// pixel * gains[c] + gains[3 + c], as [3, height, width], or with `focus` as YOLOv5's
// [12, height / 2, width / 2].
extern "C" __global__ void preprocess(const Row* __restrict__ rows, Value* __restrict__ input,
                                      const float* __restrict__ gains, int width, int height,
                                      float fill, int bgr, int focus) {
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
#pragma unroll
    for (int c = 0; c < 3; ++c) stored[c] = sample(row, c, stored_x, stored_y);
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
