// Passes between a network's convolutions, over tensors whose channels are last. Each thread moves
// one group of eight channels in a single access.
#include "common.cuh"
#include "epilogue.cuh"

#define GROUP 8

// What follows a layer that a library has run. The target may be the source. `biases` and `residual`
// may be null. Pitches are in groups, from one pixel to the next.
extern "C" __global__ void activate(Group* target, int count, int target_pitch, const Group* source,
                                    int source_pitch, int depth, const Group* biases,
                                    const Group* residual, int residual_pitch, const Epilogue epilogue) {
  const unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= (unsigned)count) return;
  const long long pixel = index / depth, place = index % depth;
  Group group = source[pixel * source_pitch + place], bias = {}, added = {};
  if (biases) bias = biases[place];
  if (residual) added = residual[pixel * residual_pitch + place];
  float sums[GROUP];
  for (int i = 0; i < GROUP; ++i) sums[i] = to_float(group.values[i]) + to_float(bias.values[i]);
  epilogue.activate(sums);
  for (int i = 0; i < GROUP; ++i) {
    group.values[i] = to_value(residual ? epilogue.with_residual(sums[i], added.values[i]) : sums[i]);
  }
  target[pixel * target_pitch + place] = group;
}

// Copies `depth` groups of each pixel. Each source pixel becomes a square of `scale` by `scale` in
// the target, whose rows have `width`.
extern "C" __global__ void copy_channels(Group* target, int count, int target_pitch,
                                         const Group* source, int source_pitch, int depth,
                                         int width, int scale) {
  const unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= (unsigned)count) return;
  const unsigned pixel = index / depth, group = index % depth;
  unsigned from = pixel;
  if (scale > 1) from = pixel / width / scale * (width / scale) + pixel % width / scale;
  target[(long long)pixel * target_pitch + group] = source[(long long)from * source_pitch + group];
}

// The largest or the mean of each square window. Padding is left out of the largest; a mean has
// none. The target is [rows, out_height, out_width, depth].
extern "C" __global__ void pool(Group* target, int count, const Group* source, int source_pitch,
                                int depth, int height, int width, int out_height, int out_width,
                                int side, int stride, int padding, int is_mean) {
  const unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= (unsigned)count) return;
  const unsigned pixel = index / depth, line = pixel / out_width;
  const int top = line % out_height * stride - padding, left = pixel % out_width * stride - padding;
  source += (long long)(line / out_height) * height * width * source_pitch + index % depth;
  const int first_y = max(top, 0), first_x = max(left, 0);
  float results[GROUP];
  const Group first = source[(long long)(first_y * width + first_x) * source_pitch];
  for (int i = 0; i < GROUP; ++i) results[i] = is_mean ? 0.0f : to_float(first.values[i]);
  for (int y = first_y; y < min(top + side, height); ++y) {
    for (int x = first_x; x < min(left + side, width); ++x) {
      const Group group = source[(long long)(y * width + x) * source_pitch];
      for (int i = 0; i < GROUP; ++i) {
        const float value = to_float(group.values[i]);
        if (is_mean) results[i] += value;
        else if (value > results[i] || value != value) results[i] = value;
      }
    }
  }
  const float scale = is_mean ? 1.0f / (side * side) : 1.0f;
  Group result;
  for (int i = 0; i < GROUP; ++i) result.values[i] = to_value(results[i] * scale);
  target[index] = result;
}

#define MEAN_THREADS 128

// The mean of each channel over a row's pixels. A block gives one of the target's groups, which
// are [rows, depth].
extern "C" __global__ void mean_of_pixels(Group* target, const Group* source, int source_pitch,
                                          int depth, int pixel_count) {
  __shared__ float sums[GROUP][MEAN_THREADS + 1];
  source += (long long)(blockIdx.x / depth) * pixel_count * source_pitch + blockIdx.x % depth;
  float own[GROUP] = {};
#pragma unroll 4
  for (int pixel = threadIdx.x; pixel < pixel_count; pixel += MEAN_THREADS) {
    const Group group = source[(long long)pixel * source_pitch];
    for (int i = 0; i < GROUP; ++i) own[i] += to_float(group.values[i]);
  }
  for (int i = 0; i < GROUP; ++i) sums[i][threadIdx.x] = own[i];
  __syncthreads();
  if (threadIdx.x >= GROUP) return;
  float total = 0.0f;
#pragma unroll 16
  for (int thread = 0; thread < MEAN_THREADS; ++thread) total += sums[threadIdx.x][thread];
  target[blockIdx.x].values[threadIdx.x] = to_value(total / pixel_count);
}

// Multiplies each row's channels by its factors, which are [rows, depth].
extern "C" __global__ void scale_channels(Group* target, int count, const Group* source,
                                          int source_pitch, int depth, int pixel_count,
                                          const Group* factors) {
  const unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= (unsigned)count) return;
  const unsigned pixel = index / depth, place = index % depth;
  Group group = source[(long long)pixel * source_pitch + place];
  const Group factor = factors[pixel / pixel_count * depth + place];
  for (int i = 0; i < GROUP; ++i) {
    group.values[i] = to_value(to_float(group.values[i]) * to_float(factor.values[i]));
  }
  target[index] = group;
}
