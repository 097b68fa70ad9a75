// Passes between a network's convolutions, over tensors whose channels are last. Each thread moves
// one group of eight channels in a single access.
#include "common.cuh"

#define GROUP 8

struct alignas(16) Group {
  Value values[GROUP];
};

// In place: adds the bias, applies SiLU if asked, and clamps. NaN stays NaN.
extern "C" __global__ void activate(Group* tensor, int count, const Group* biases, int depth,
                                    int silu, float low, float high) {
  const unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= (unsigned)count) return;
  Group group = tensor[index];
  const Group bias = biases[index % depth];
  for (int i = 0; i < GROUP; ++i) {
    float value = to_float(group.values[i]) + to_float(bias.values[i]);
    if (silu) value *= sigmoid(value);
    group.values[i] = to_value(value < low ? low : value > high ? high : value);
  }
  tensor[index] = group;
}

// Copies `depth` groups of each pixel. Pitches are in groups, from one pixel to the next. Each
// source pixel becomes a square of `scale` by `scale` in the target, whose rows have `width`.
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
