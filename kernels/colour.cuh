// From the samples of a picture to the RGB that a player shows.
#include "sampling.cuh"

// BT.2408's reference white, which SDR shows at 1.
#define WHITE_NITS 203.0f
// Light up to this share of white is kept as it is. All above it is compressed into the rest.
#define KNEE 0.6f

__device__ inline float power_of(float base, float exponent) {
  return expf(logf(fmaxf(base, 1e-12f)) * exponent);
}

// BT.2100's PQ curve.
__device__ inline float pq_nits(float signal) {
  const float root = power_of(signal, 1.0f / 78.84375f);
  const float ratio = (root - 0.8359375f) / (18.8515625f - 18.6875f * root);
  return 10000.0f * power_of(ratio, 1.0f / 0.1593017578125f);
}

// The inverse of BT.2100's HLG curve.
__device__ inline float hlg_scene_light(float signal) {
  if (signal <= 0.5f) return signal * signal / 3.0f;
  return (expf((signal - 0.55991073f) / 0.17883277f) + 0.28466892f) / 12.0f;
}

// HDR levels in 0-255 to SDR levels of BT.709, in place. The curve is fixed, so that a frame's
// colours depend on no other frame, nor on metadata that is often missing or wrong.
__device__ inline void tone_map(const Roi& row, float* rgb) {
  const bool is_pq = row.effects & PQ;
  float source[3], gain = 1.0f / WHITE_NITS;
#pragma unroll
  for (int c = 0; c < 3; ++c) {
    source[c] = is_pq ? pq_nits(rgb[c] / 255.0f) : hlg_scene_light(rgb[c] / 255.0f);
  }
  if (!is_pq) {
    // As on the reference display, of 1,000 cd/m2.
    const float luminance = 0.2627f * source[0] + 0.6780f * source[1] + 0.0593f * source[2];
    gain *= 1000.0f * power_of(luminance, 0.2f);
  }
  float peak = KNEE;
#pragma unroll
  for (int c = 0; c < 3; ++c) {
    const float* mix = row.to_bt709 + 3 * c;
    rgb[c] = gain * (mix[0] * source[0] + mix[1] * source[1] + mix[2] * source[2]);
    peak = fmaxf(peak, rgb[c]);
  }
  // One factor for all three keeps the hue.
  const float excess = peak - KNEE;
  const float factor = (KNEE + (1.0f - KNEE) * excess / (1.0f - KNEE + excess)) / peak;
#pragma unroll
  for (int c = 0; c < 3; ++c) rgb[c] = 255.0f * power_of(rgb[c] * factor, 1.0f / 2.4f);
}

// RGB in 0-255 at a position of the output: bilinear, or with one of Pillow's filters. Those run
// along the stored axes, so they do not suit an oblique picture.
template <bool Effects>
__device__ inline void rgb_at(const Roi& row, float x, float y, int filter_radius, float* rgb) {
  const float* warp = row.to_stored;
  const float stored_x = warp[0] * x + warp[1] * y + warp[2];
  const float stored_y = warp[3] * x + warp[4] * y + warp[5];
  const bool is_oblique = Effects && row.effects & OBLIQUE;
  float stored[3];
  if (filter_radius && !is_oblique) {
    sample_antialiased<Effects>(row, stored_x, stored_y, filter_radius, stored);
  } else {
#pragma unroll
    for (int c = 0; c < 3; ++c) stored[c] = sample<Effects>(row, c, stored_x, stored_y);
  }
#pragma unroll
  for (int c = 0; c < 3; ++c) {
    const float* mix = row.to_rgb + 4 * c;
    const float level = mix[0] * stored[0] + mix[1] * stored[1] + mix[2] * stored[2] + mix[3];
    rgb[c] = clamp_to(level, 0.0f, 255.0f);
  }
  if (Effects && row.effects & (PQ | HLG)) tone_map(row, rgb);
  const int* bounds = row.stored_bounds;
  if (is_oblique && (stored_x < bounds[0] || stored_y < bounds[1] || stored_x > bounds[2] ||
                     stored_y > bounds[3])) {
    rgb[0] = rgb[1] = rgb[2] = 0.0f;
  }
}
