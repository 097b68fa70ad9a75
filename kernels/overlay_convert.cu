// A picture of any layout, orientation and colours to upright NV12. Plain NV12 does not need it.
#include "colour.cuh"

#define BLACK_LUMA 16
#define NO_CHROMA 128

__device__ inline unsigned char mixed(const float* mix, float a, float b, float c) {
  return (unsigned char)rintf(clamp_to(mix[0] * a + mix[1] * b + mix[2] * c + mix[3], 0.0f, 255.0f));
}

// The 2x2 pixels from (x, y), where `to_rgb` leads to the canvas's Y, Cb and Cr. Subsampled chroma
// is read once, at the block's centre, so that 4:2:0 passes through unblurred.
template <bool Effects>
__device__ inline void mix_block(const Roi& row, int x, int y, int pitch, unsigned char* luma,
                                 unsigned char* chroma) {
  const bool subsampled = row.chroma_shift[0] > 0;
  float stored[3], sums[3] = {0.0f, 0.0f, 0.0f};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float u = x + i % 2 + 0.5f, v = y + i / 2 + 0.5f;
    stored[0] = sample_at<Effects>(row, 0, u, v);
    if (i == 0 || !subsampled) {
      const float to_centre = subsampled ? 0.5f : 0.0f;
      stored[1] = sample_at<Effects>(row, 1, u + to_centre, v + to_centre);
      stored[2] = sample_at<Effects>(row, 2, u + to_centre, v + to_centre);
    }
    luma[i / 2 * pitch + i % 2] = mixed(row.to_rgb, stored[0], stored[1], stored[2]);
#pragma unroll
    for (int c = 0; c < 3; ++c) sums[c] += stored[c];
  }
  chroma[0] = mixed(row.to_rgb + 4, sums[0] / 4, sums[1] / 4, sums[2] / 4);
  chroma[1] = mixed(row.to_rgb + 8, sums[0] / 4, sums[1] / 4, sums[2] / 4);
}

// The same through RGB, for a picture that no matrix converts.
__device__ inline void render_block(const Roi& row, int x, int y, int pitch, unsigned char* luma,
                                    unsigned char* chroma) {
  float blue = 0.0f, red = 0.0f;
#pragma unroll 1
  for (int i = 0; i < 4; ++i) {
    float rgb[3];
    rgb_at<true>(row, x + i % 2 + 0.5f, y + i / 2 + 0.5f, 0, rgb);
    const float grey = 0.2126f * rgb[0] + 0.7152f * rgb[1] + 0.0722f * rgb[2];
    luma[i / 2 * pitch + i % 2] = (unsigned char)rintf(BLACK_LUMA + grey * (219.0f / 255.0f));
    blue += (rgb[2] - grey) / 1.8556f;
    red += (rgb[0] - grey) / 1.5748f;
  }
  chroma[0] = (unsigned char)rintf(NO_CHROMA + blue / 4 * (224.0f / 255.0f));
  chroma[1] = (unsigned char)rintf(NO_CHROMA + red / 4 * (224.0f / 255.0f));
}

// One thread for each 2x2 pixels. The picture fills the even area from (left, top) to
// (right, bottom), where `to_stored` starts.
template <bool Effects>
__device__ inline void write_block(const Roi& row, unsigned char* canvas, int left, int top,
                                   int right, int bottom, int width, int height) {
  const int x = 2 * (blockIdx.x * blockDim.x + threadIdx.x);
  const int y = 2 * (blockIdx.y * blockDim.y + threadIdx.y);
  if (x >= width || y >= height) return;
  unsigned char* luma = canvas + y * width + x;
  unsigned char* chroma = canvas + (height + y / 2) * width + x;
  if (x < left || x >= right || y < top || y >= bottom) {
    luma[0] = luma[1] = luma[width] = luma[width + 1] = BLACK_LUMA;
    chroma[0] = chroma[1] = NO_CHROMA;
  } else if (Effects && row.effects & (PQ | HLG | OBLIQUE)) {
    render_block(row, x - left, y - top, width, luma, chroma);
  } else {
    mix_block<Effects>(row, x - left, y - top, width, luma, chroma);
  }
}

extern "C" __global__ void convert_picture(
    const Roi* __restrict__ rows, unsigned char* __restrict__ canvas, int left, int top, int right,
    int bottom, int width, int height) {
  write_block<false>(rows[0], canvas, left, top, right, bottom, width, height);
}

extern "C" __global__ void convert_picture_with_effects(
    const Roi* __restrict__ rows, unsigned char* __restrict__ canvas, int left, int top, int right,
    int bottom, int width, int height) {
  write_block<true>(rows[0], canvas, left, top, right, bottom, width, height);
}
