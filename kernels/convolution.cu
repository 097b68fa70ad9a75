// Convolutions in which each row of the batch has weights of its own, with the bias and the
// activation, unless that is GELU. Tensors are fp16 with their channels last, in groups of eight;
// sums are fp32.
// blockIdx.z is the row. Only for NVIDIA's GPUs: see tensor_cores.cuh.
#include "common.cuh"
#include "layer.cuh"
#include "tensor_cores.cuh"

// The groups of eight products that a step of `convolve` adds to each sum.
#define STEP 4

struct alignas(8) HalfGroup {
  Value values[4];
};
template <int Count>
struct alignas(4 * Count) Pairs {
  unsigned pairs[Count];
};

template <int Count>
__device__ inline Pairs<Count / 2> rounded(const float (&sums)[Count]) {
  Pairs<Count / 2> result;
#pragma unroll
  for (int i = 0; i < Count; i += 2) result.pairs[i / 2] = to_pair(sums[i], sums[i + 1]);
  return result;
}

// Where a group of a line lies in a tile, such that eight lines in a row share no memory bank.
__device__ inline int swizzled(int line, int group) { return line * STEP + (group ^ (line >> 1 & 3)); }

// An implicit matrix product: a block takes `Pixels` of one row and `Channels` of its output.
// Weights are [out_channels, kernel height, kernel width, in_channels rounded up to a group].
// The four warps split the channels `Across` ways. `Stages` steps are in shared memory at a time.
template <int Pixels, int Channels, int Across, int Stages>
__device__ inline void convolve(const Layer& layer) {
  constexpr int Tall = Pixels * Across / 4 / 16, Wide = Channels / Across / 16;
  constexpr int PixelLoads = Pixels / 32, WeightLoads = (Channels + 31) / 32;
  __shared__ Group tiles[Stages][(Pixels + Channels) * STEP];

  const int depth = (layer.in_channels + 7) / 8, length = layer.kernel[0] * layer.kernel[1] * depth;
  const int channel_tiles = (layer.out_channels + Channels - 1) / Channels;
  // Neighbouring blocks read the same pixels, which they then find in the cache.
  const int first_pixel = blockIdx.x / channel_tiles * Pixels;
  const int first_channel = blockIdx.x % channel_tiles * Channels;
  const int pixel_count = layer.out_height * layer.out_width;
  const char* block = layer.blocks[blockIdx.z];
  const Group* weights = (const Group*)(block + layer.weight_at);
  const Group* input = layer.input + (long long)blockIdx.z * layer.in_pitches[0];

  // At each step a thread loads one group of every 32nd line of the tiles.
  const int own_line = threadIdx.x / STEP, own_group = threadIdx.x % STEP;
  int top[PixelLoads], left[PixelLoads], corner[PixelLoads], filter[WeightLoads];
#pragma unroll
  for (int i = 0; i < PixelLoads; ++i) {
    // Pixels and channels past the end repeat the last, and are not stored.
    const int pixel = min(first_pixel + own_line + 32 * i, pixel_count - 1), y = layer.line_of(pixel);
    top[i] = y * layer.stride[0] - layer.padding[0];
    left[i] = (pixel - y * layer.out_width) * layer.stride[1] - layer.padding[1];
    corner[i] = top[i] * layer.in_pitches[1] + left[i] * layer.in_pitches[2];
  }
#pragma unroll
  for (int i = 0; i < WeightLoads; ++i) {
    // Each 16 channels are shuffled so that a thread ends up with the sums of four neighbours.
    const int line = own_line + 32 * i;
    const int channel = (line & ~14) | (line & 6) << 1 | (line & 8) >> 2;
    filter[i] = min(first_channel + channel, layer.out_channels - 1) * length;
  }

  int position = own_group, group = own_group, down = 0, across = 0;
  const auto load = [&](int stage) {
#pragma unroll 1
    for (; group >= depth; group -= depth) {
      across += layer.dilation[1];
      if (across == layer.kernel[1] * layer.dilation[1]) across = 0, down += layer.dilation[0];
    }
    const bool is_left = position < length;
    // What lies behind the last channel is not ours, and may not even be finite.
    const int size = is_left ? min(16, 2 * layer.in_channels - 16 * group) : 0;
    const int offset = down * layer.in_pitches[1] + across * layer.in_pitches[2] + group;
    Group* target = tiles[stage] + swizzled(own_line, own_group);
#pragma unroll
    for (int i = 0; i < PixelLoads; ++i) {
      const bool is_read = is_left && layer.is_inside(top[i] + down, left[i] + across);
      copy_async(target + 32 * i * STEP, input + (is_read ? corner[i] + offset : 0),
                 is_read ? size : 0);
    }
#pragma unroll
    for (int i = 0; i < WeightLoads; ++i) {
      if (Channels % 32 && own_line + 32 * i >= Channels) break;
      copy_async(target + (Pixels + 32 * i) * STEP, weights + (is_left ? filter[i] + position : 0),
                 is_left ? 16 : 0);
    }
    position += STEP, group += STEP;
  };

  const int steps = (length + STEP - 1) / STEP;
#pragma unroll
  for (int stage = 0; stage < Stages - 1; ++stage) {
    if (stage < steps) load(stage);
    commit_copies();
  }

  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int warp_pixel = warp / Across * Tall * 16, warp_channel = warp % Across * Wide * 16;
  const int own_channel = first_channel + warp_channel + lane % 4 * 4;
  const int stored_channels = (layer.out_channels + 7) / 8 * 8;
  float sums[Tall][Wide][2][4];
#pragma unroll
  for (int n = 0; n < Wide; ++n) {
    HalfGroup bias = {};
    if (layer.bias_at >= 0 && own_channel + 16 * n < stored_channels) {
      bias = ((const HalfGroup*)(block + layer.bias_at))[own_channel / 4 + 4 * n];
    }
#pragma unroll
    for (int i = 0; i < Tall * 8; ++i) {
      sums[i / 8][n][i / 4 % 2][i % 4] = to_float(bias.values[i / 4 % 2 * 2 + i % 2]);
    }
  }

  for (int step = 0, stage = 0; step < steps; ++step, stage = stage + 1 < Stages ? stage + 1 : 0) {
    await_copies<Stages - 2>();
    __syncthreads();
    if (step + Stages - 1 < steps) load(stage ? stage - 1 : Stages - 1);
    commit_copies();
#pragma unroll
    for (int half = 0; half < STEP; half += 2) {
      const Group* pixels = tiles[stage] + swizzled(warp_pixel + lane % 16, half + lane / 16);
      const Group* filters = tiles[stage] + Pixels * STEP +
                             swizzled(warp_channel + lane / 16 * 8 + lane % 8, half + lane / 8 % 2);
      unsigned a[Tall][4], b[Wide][4];
#pragma unroll
      for (int m = 0; m < Tall; ++m) load_matrices(a[m], pixels + 16 * m * STEP);
#pragma unroll
      for (int n = 0; n < Wide; ++n) load_matrices(b[n], filters + 16 * n * STEP);
#pragma unroll
      for (int i = 0; i < Tall * Wide; ++i) {
        const int m = i / Wide, n = i % Wide;
        multiply_add(sums[m][n][0], a[m], b[n][0], b[n][1]);
        multiply_add(sums[m][n][1], a[m], b[n][2], b[n][3]);
      }
    }
  }

  Group* output = layer.output + (long long)blockIdx.z * layer.out_pitches[0];
#pragma unroll
  for (int i = 0; i < 2 * Tall; ++i) {
    const int pixel = first_pixel + warp_pixel + 8 * i + lane / 4, y = layer.line_of(pixel);
    if (pixel >= pixel_count) break;
    const int x = pixel - y * layer.out_width;
    Pairs<2>* target = (Pairs<2>*)(output + y * layer.out_pitches[1] + x * layer.out_pitches[2]);
    // All are loaded before any is needed, since a load cannot pass a store.
    HalfGroup added[Wide] = {};
    if (layer.residual) {
      const Group* source = layer.residual + (long long)blockIdx.z * layer.residual_pitches[0] +
                            y * layer.residual_pitches[1] + x * layer.residual_pitches[2];
#pragma unroll
      for (int n = 0; n < Wide; ++n) {
        if (own_channel + 16 * n >= stored_channels) break;
        added[n] = ((const HalfGroup*)source)[own_channel / 4 + 4 * n];
      }
    }
#pragma unroll
    for (int n = 0; n < Wide; ++n) {
      const auto& own = sums[i / 2][n];
      const int first = i % 2 * 2;
      float four[4] = {own[0][first], own[0][first + 1], own[1][first], own[1][first + 1]};
      layer.epilogue.activate<false>(four);
      if (layer.residual) {
#pragma unroll
        for (int c = 0; c < 4; ++c) four[c] = layer.epilogue.with_residual(four[c], added[n].values[c]);
      }
      if (own_channel + 16 * n < stored_channels) target[own_channel / 4 + 4 * n] = rounded(four);
    }
  }
}

extern "C" __global__ void convolve_64x32(const Layer layer) { convolve<64, 32, 2, 4>(layer); }
extern "C" __global__ void convolve_64x64(const Layer layer) { convolve<64, 64, 2, 4>(layer); }
extern "C" __global__ void convolve_64x128(const Layer layer) { convolve<64, 128, 4, 3>(layer); }
extern "C" __global__ void convolve_128x16(const Layer layer) { convolve<128, 16, 1, 3>(layer); }
extern "C" __global__ void convolve_128x32(const Layer layer) { convolve<128, 32, 1, 3>(layer); }
extern "C" __global__ void convolve_128x64(const Layer layer) { convolve<128, 64, 2, 3>(layer); }
extern "C" __global__ void convolve_128x96(const Layer layer) { convolve<128, 96, 2, 3>(layer); }
extern "C" __global__ void convolve_128x128(const Layer layer) { convolve<128, 128, 2, 3>(layer); }

// The lines of one column that a thread of `convolve_depthwise` takes, so that they share weights.
#define LINES 2

// Each channel has a filter of its own: weights are [kernel height, kernel width, channels rounded
// up to a group]. A `Side` other than 0 is the kernel's, which lets all the loads start at once.
template <int Side>
__device__ inline void convolve_depthwise(const Layer& layer) {
  const int depth = (layer.in_channels + 7) / 8, index = blockIdx.x * THREADS + threadIdx.x;
  const int pixel = (unsigned)index / depth, group = index - pixel * depth;
  const int y = layer.line_of(pixel) * LINES, x = pixel - y / LINES * layer.out_width;
  if (y >= layer.out_height) return;
  const char* block = layer.blocks[blockIdx.z];
  const Group* weights = (const Group*)(block + layer.weight_at) + group;
  const Group* input = layer.input + (long long)blockIdx.z * layer.in_pitches[0] + group;

  Group bias = {};
  if (layer.bias_at >= 0) bias = ((const Group*)(block + layer.bias_at))[group];
  float sums[LINES][8];
#pragma unroll
  for (int i = 0; i < LINES * 8; ++i) sums[i / 8][i % 8] = to_float(bias.values[i % 8]);

  const int height = Side ? Side : layer.kernel[0], width = Side ? Side : layer.kernel[1];
#pragma unroll
  for (int down = 0; down < height; ++down) {
#pragma unroll
    for (int across = 0; across < width; ++across) {
      const Group weight = weights[(down * width + across) * depth];
      const int column = x * layer.stride[1] - layer.padding[1] + across * layer.dilation[1];
#pragma unroll
      for (int i = 0; i < LINES; ++i) {
        const int line = (y + i) * layer.stride[0] - layer.padding[0] + down * layer.dilation[0];
        Pairs<4> bits = {};
        if (layer.is_inside(line, column)) {
          bits = (const Pairs<4>&)input[line * layer.in_pitches[1] + column * layer.in_pitches[2]];
        }
        Group value;
        memcpy(&value, &bits, sizeof value);
#pragma unroll
        for (int c = 0; c < 8; ++c) sums[i][c] += to_float(value.values[c]) * to_float(weight.values[c]);
      }
    }
  }

  Group* output = layer.output + (long long)blockIdx.z * layer.out_pitches[0] + group;
#pragma unroll
  for (int i = 0; i < LINES; ++i) {
    if (y + i >= layer.out_height) break;
    Group* target = output + (y + i) * layer.out_pitches[1] + x * layer.out_pitches[2];
    layer.epilogue.activate<false>(sums[i]);
    *(Pairs<4>*)target = rounded(sums[i]);
  }
}

extern "C" __global__ void depthwise(const Layer layer) { convolve_depthwise<0>(layer); }
extern "C" __global__ void depthwise_3x3(const Layer layer) { convolve_depthwise<3>(layer); }

// Any [rows, channels, height, width] tensor to one that the kernels above can read. A thread
// fills one group; `count` is the groups in a row, and the steps are in values.
extern "C" __global__ void pack_channels(Group* target, int count, const Value* source, int channels,
                                         int width, long long row_step, int channel_step,
                                         int line_step, int pixel_step) {
  const unsigned index = blockIdx.x * THREADS + threadIdx.x, depth = (channels + 7) / 8;
  if (index >= (unsigned)count) return;
  const unsigned pixel = index / depth, first = index % depth * 8;
  source += blockIdx.z * row_step + (long long)(pixel / width) * line_step +
            (long long)(pixel % width) * pixel_step;
  Group group = {};
#pragma unroll
  for (int c = 0; c < 8; ++c) {
    if (first + c < channels) group.values[c] = source[(long long)(first + c) * channel_step];
  }
  target[(long long)blockIdx.z * count + index] = group;
}

// For a layer that has no kernel here: `count` groups from each row's block, one row after another.
extern "C" __global__ void gather_weights(Group* target, int count, const char* const* blocks,
                                          long long weight_at) {
  const int index = blockIdx.x * THREADS + threadIdx.x;
  if (index >= count) return;
  const Group* source = (const Group*)(blocks[blockIdx.z] + weight_at);
  target[(long long)blockIdx.z * count + index] = source[index];
}
