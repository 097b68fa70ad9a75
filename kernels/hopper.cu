// Convolutions and matrix products on compute capability 9.0, for a batch with one set of weights,
// with the bias, the activation and a residual. Tensors are fp16 with their channels last.
//
// A block stays on its processor and takes tile after tile of the result. One thread loads, through
// a ring of stages. Two warpgroups take the tiles in turn, so that one multiplies while the
// other finishes its tile and stores it. This is a persistent, warp-specialised ping-pong GEMM.
#include "common.cuh"
#include "epilogue.cuh"
#include "tensor_cores.cuh"
#include "hopper.cuh"

#define WARPGROUP 128  // threads
#define LINE_BYTES 128

// videoinfer/engines/torch/kernels/hopper.py packs this struct and must change with it.
struct Product {
  // Lines are pixels, but for the weights, whose lines are output channels and hold tap after tap.
  TensorMap input, weights, residual, output;
  const unsigned* biases;  // in pairs, or null
  int has_windows;         // whether the input's map is one of windows
  int has_residual;
  int pixels, out_height, out_width, out_channels;
  int in_channels, tap_values;                        // the second may have padding
  int kernel[2], stride[2], dilation[2], padding[2];  // down, then across
  Epilogue epilogue;
};

__device__ inline Value half_of(unsigned pair, int index) {
  Value values[2];
  memcpy(values, &pair, sizeof values);
  return values[index];
}

// A warpgroup's tile has `Tall` times 64 pixels, and `Wide` times 64 channels.
template <int Tall, int Wide, int Stages>
struct Pipeline {
  static constexpr int Pixels = 64 * Tall, Channels = 64 * Wide;
  static constexpr int PanelBytes = Pixels * LINE_BYTES;

  // Each has 64 input channels of one tap: the pixels' lines, and then the weights'.
  char stages[Stages][(Pixels + Channels) * LINE_BYTES];
  // Each warpgroup's residual, and then its result.
  char results[2][Wide][PanelBytes];
  Barrier loaded[Stages], used[Stages];
  Barrier turn[2], vacant[2], written[2];

  __device__ static int channel_tiles(const Product& p) {
    return (p.out_channels + Channels - 1) / Channels;
  }
  // Neighbouring tiles have the same pixels, which they then find in the cache.
  __device__ static int tiles(const Product& p) {
    return (p.pixels + Pixels - 1) / Pixels * channel_tiles(p);
  }

  __device__ void load(const Product& p) {
    int stage = 0, round = 0;
    for (int tile = blockIdx.x; tile < tiles(p); tile += gridDim.x) {
      const int pixel = tile / channel_tiles(p) * Pixels, line = pixel / p.out_width;
      const int x = pixel % p.out_width * p.stride[1] - p.padding[1];
      const int y = line % p.out_height * p.stride[0] - p.padding[0], row = line / p.out_height;
      const int filter = tile % channel_tiles(p) * Channels;
      for (int down = 0, tap = 0; down < p.kernel[0]; ++down) {
        for (int across = 0; across < p.kernel[1]; ++across, tap += p.tap_values) {
          // Past the last channel the input is zero, so the next tap's weights add nothing.
          for (int channel = 0; channel < p.in_channels; channel += 64) {
            await_phase(used[stage], round - 1);
            arrive_announcing(loaded[stage], sizeof stages[0]);
            if (p.has_windows) {
              load_windows(stages[stage], p.input, loaded[stage], channel, x, y, row,
                           across * p.dilation[1], down * p.dilation[0]);
            } else {
              load_tile(stages[stage], p.input, loaded[stage], channel, pixel);
            }
            load_tile(stages[stage] + PanelBytes, p.weights, loaded[stage], tap + channel, filter);
            if (++stage == Stages) stage = 0, ++round;
          }
        }
      }
    }
  }

  // Over the steps of one tile, of which the first is the ring's `first`.
  __device__ void multiply(float (&sums)[Tall][32 * Wide], int first, int steps, int warpgroup) {
    int stage = first % Stages, round = first / Stages, before = 0;
#pragma unroll
    for (int m = 0; m < Tall; ++m) pin(sums[m]);
    for (int step = 0; step < steps; ++step) {
      await_phase(loaded[stage], round);
      const Operand pixels = Operand::of(stages[stage]), weights = pixels + PanelBytes;
      begin_products();
#pragma unroll
      for (int i = 0; i < 4 * Tall; ++i) {
        const int m = i % Tall, part = i / Tall * 32;
        multiply_tiles(sums[m], pixels + (m * 64 * LINE_BYTES + part), weights + part);
      }
      commit_products();
      await_products<1>();
      if (step && threadIdx.x % 32 == 0) arrive(used[before]);
      before = stage;
      if (++stage == Stages) stage = 0, ++round;
    }
    if (threadIdx.x % 32 == 0) arrive(turn[1 - warpgroup]);
    join_lanes();
    await_products<0>();
    if (threadIdx.x % 32 == 0) arrive(used[before]);
#pragma unroll
    for (int m = 0; m < Tall; ++m) pin(sums[m]);
  }

  template <bool HasResidual>
  __device__ void write(const float (&sums)[Tall][32 * Wide], const Epilogue& epilogue, int warpgroup) {
    const int lane = threadIdx.x % 32, line = threadIdx.x % WARPGROUP / 32 * 16 + lane / 4;
    char* own = results[warpgroup][0] + line * LINE_BYTES + lane % 4 * 4;
#pragma unroll
    for (int group = 0; group < 8 * Wide; ++group) {
      char* column = own + group / 8 * PanelBytes + (group % 8 ^ lane / 4) * 16;
      unsigned pairs[2 * Tall];
#pragma unroll
      for (int i = 0; i < 2 * Tall && HasResidual; ++i) {
        pairs[i] = *(unsigned*)(column + (i / 2 * 64 + i % 2 * 8) * LINE_BYTES);
      }
#pragma unroll
      for (int i = 0; i < 2 * Tall; ++i) {
        float first = sums[i / 2][4 * group + i % 2 * 2], second = sums[i / 2][4 * group + i % 2 * 2 + 1];
        if (HasResidual) {
          first = epilogue.with_residual(first, half_of(pairs[i], 0));
          second = epilogue.with_residual(second, half_of(pairs[i], 1));
        }
        *(unsigned*)(column + (i / 2 * 64 + i % 2 * 8) * LINE_BYTES) = to_pair(first, second);
      }
    }
  }

  __device__ void work(const Product& p, int warpgroup) {
    const int steps = p.kernel[0] * p.kernel[1] * ((p.in_channels + 63) / 64);
    const bool is_leader = threadIdx.x % WARPGROUP == 0;
    for (int round = 0, tile = blockIdx.x + warpgroup * gridDim.x; tile < tiles(p);
         ++round, tile += 2 * gridDim.x) {
      const int pixel = tile / channel_tiles(p) * Pixels, filter = tile % channel_tiles(p) * Channels;
      float sums[Tall][32 * Wide];
      unsigned biases[8 * Wide] = {};
      if (p.biases) {
#pragma unroll
        for (int i = 0; i < 8 * Wide; ++i) {
          // Channels past the end are not stored.
          biases[i] = p.biases[min(filter / 2 + 4 * i + (int)threadIdx.x % 4, (p.out_channels - 1) / 2)];
        }
      }
      if (is_leader) {
        await_stores();
        arrive_announcing(vacant[warpgroup], p.has_residual * sizeof results[0]);
        for (int n = 0; n < Wide * p.has_residual; ++n) {
          load_tile(results[warpgroup][n], p.residual, vacant[warpgroup], filter + 64 * n, pixel);
        }
      }
#pragma unroll
      for (int i = 0; i < Tall * 32 * Wide; ++i) {
        sums[i % Tall][i / Tall] = to_float(half_of(biases[i / Tall / 4], i / Tall % 2));
      }
      await_phase(turn[warpgroup], round + warpgroup - 1);
      multiply(sums, (2 * round + warpgroup) * steps, steps, warpgroup);

#pragma unroll
      for (int m = 0; m < Tall; ++m) p.epilogue.activate(sums[m]);
      await_phase(vacant[warpgroup], round);
      if (p.has_residual) write<true>(sums, p.epilogue, warpgroup);
      else write<false>(sums, p.epilogue, warpgroup);
      publish_writes();
      arrive(written[warpgroup]);
      if (is_leader) {
        await_phase(written[warpgroup], round);
        for (int n = 0; n < Wide; ++n) store_tile(results[warpgroup][n], p.output, filter + 64 * n, pixel);
      }
    }
    if (is_leader) await_stores();
  }

  __device__ static void run(const Product& p) {
    Pipeline& self = *(Pipeline*)shared_memory();
    if (threadIdx.x == 0) {
      for (int i = 0; i < Stages; ++i) start_barrier(self.loaded[i], 1), start_barrier(self.used[i], 4);
      for (int i = 0; i < 2; ++i) {
        start_barrier(self.turn[i], 4);
        start_barrier(self.vacant[i], 1);
        start_barrier(self.written[i], WARPGROUP);
      }
      publish_writes();
    }
    __syncthreads();
    const int warpgroup = in_all_lanes(threadIdx.x / WARPGROUP);
    if (warpgroup < 2) self.work(p, warpgroup);
    else if (threadIdx.x == 2 * WARPGROUP) self.load(p);
  }
};

#define BOUNDS __launch_bounds__(2 * WARPGROUP + 32, 1)

extern "C" BOUNDS __global__ void product_128x128(const __grid_constant__ Product product) {
  Pipeline<2, 2, 5>::run(product);
}
extern "C" BOUNDS __global__ void product_256x64(const __grid_constant__ Product product) {
  Pipeline<4, 1, 4>::run(product);
}
extern "C" BOUNDS __global__ void product_64x128(const __grid_constant__ Product product) {
  Pipeline<1, 2, 8>::run(product);
}
