// Pictures of any size and format to one batch of model input, in a single pass.
#include "colour.cuh"

enum Colours { RGB, BGR, GREY };

__device__ inline void store(Value* target, float value) { *target = to_value(value); }
__device__ inline void store(unsigned char* target, float value) {
  *target = (unsigned char)clamp_to(value + 0.5f, 0.0f, 255.0f);
}

// One thread for each input pixel; blockIdx.z is the row. Output channel c is
// pixel * gains[c] + gains[3 + c], as [channels, height, width] or [height, width, channels].
// 12 channels are YOLOv5's [12, height / 2, width / 2]. A `filter_radius` of 0 is plain bilinear.
template <bool Effects, class Element>
__device__ inline void write_input(const Roi* rows, Element* input, const float* gains, int width,
                                   int height, float fill, int colours, int channels,
                                   int channels_last, int filter_radius) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x;
  const int y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x >= width || y >= height) return;
  const Roi& row = rows[blockIdx.z];
  // So that a CUDA graph with the plain kernel can follow a launch of the other.
  if (!Effects && row.effects) return;

  float rgb[3] = {fill, fill, fill};
  if (x >= row.content[0] && y >= row.content[1] && x < row.content[2] && y < row.content[3]) {
    rgb_at<Effects>(row, x + 0.5f, y + 0.5f, filter_radius, rgb);
    if (colours == GREY) rgb[0] = rgb[1] = rgb[2] = 0.299f * rgb[0] + 0.587f * rgb[1] + 0.114f * rgb[2];
  }

  const int count = channels == 1 ? 1 : 3;
  int step = width * height;
  Element* target = input + (long long)blockIdx.z * count * step;
  if (channels == 12) {
    step /= 4;
    target += ((y & 1) + 2 * (x & 1)) * 3 * step + (y / 2) * (width / 2) + x / 2;
  } else if (channels_last) {
    step = 1;
    target += (y * width + x) * count;
  } else {
    target += y * width + x;
  }
#pragma unroll
  for (int c = 0; c < 3; ++c) {
    const float level = colours == BGR ? rgb[2 - c] : rgb[c];
    if (c < count) store(target + c * step, level * gains[c] + gains[3 + c]);
  }
}

extern "C" __global__ void preprocess(
    const Roi* __restrict__ rows, Value* __restrict__ input, const float* __restrict__ gains,
    int width, int height, float fill, int colours, int channels, int channels_last, int radius) {
  write_input<false>(rows, input, gains, width, height, fill, colours, channels, channels_last, radius);
}

extern "C" __global__ void preprocess_with_effects(
    const Roi* __restrict__ rows, Value* __restrict__ input, const float* __restrict__ gains,
    int width, int height, float fill, int colours, int channels, int channels_last, int radius) {
  write_input<true>(rows, input, gains, width, height, fill, colours, channels, channels_last, radius);
}

extern "C" __global__ void preprocess_bytes(
    const Roi* __restrict__ rows, unsigned char* __restrict__ input, const float* __restrict__ gains,
    int width, int height, float fill, int colours, int channels, int channels_last, int radius) {
  write_input<false>(rows, input, gains, width, height, fill, colours, channels, channels_last, radius);
}

extern "C" __global__ void preprocess_bytes_with_effects(
    const Roi* __restrict__ rows, unsigned char* __restrict__ input, const float* __restrict__ gains,
    int width, int height, float fill, int colours, int channels, int channels_last, int radius) {
  write_input<true>(rows, input, gains, width, height, fill, colours, channels, channels_last, radius);
}
