// The least, middle and greatest value of a depth map, and a thinned copy of it.
#define THREADS 512
#include "reduce.cuh"

#define BINS 256

__device__ inline bool is_finite(float value) { return fabsf(value) <= 3.4e38f; }

// One block for each row. `summary` is [rows, 3]: the minimum, lower median and maximum of the
// finite values that are not padding, or a minimum above the maximum if there are none.
// The median is exact: each of four passes settles one byte of it.
extern "C" __global__ void summarize_depth(const Roi* __restrict__ rows,
                                           const Value* __restrict__ maps, int width, int height,
                                           int input_width, int input_height, float* summary) {
  __shared__ int bins[BINS];
  __shared__ int rank;
  __shared__ unsigned settled;
  // The cells whose centres lie in the content, as `content_cells` in tasks/maps.py has them.
  const int* content = rows[blockIdx.x].content;
  const int left = min((2 * content[0] * width + input_width - 1) / (2 * input_width), width - 1);
  const int top = min((2 * content[1] * height + input_height - 1) / (2 * input_height), height - 1);
  const int columns = max((2 * content[2] * width + input_width - 1) / (2 * input_width) - left, 1);
  const int lines = max((2 * content[3] * height + input_height - 1) / (2 * input_height) - top, 1);
  const Value* corner = maps + ((long long)blockIdx.x * height + top) * width + left;

  float low = 3.4e38f, high = -3.4e38f;
  unsigned prefix = 0;
  for (int shift = 24; shift >= 0; shift -= 8) {
    if (threadIdx.x < BINS) bins[threadIdx.x] = 0;
    __syncthreads();
    // A map is smooth, so counting runs saves most of the atomic additions.
    int run_bin = 0, run_length = 0;
#pragma unroll 4
    for (int i = threadIdx.x; i < columns * lines; i += THREADS) {
      const float value = to_float(corner[i / columns * width + i % columns]);
      const unsigned bits = ordered_bits(value) >> shift;
      if (!is_finite(value) || bits >> 8 != prefix) continue;
      low = fminf(low, value), high = fmaxf(high, value);
      const int bin = bits & (BINS - 1);
      if (bin != run_bin && run_length) atomicAdd(bins + run_bin, run_length);
      run_length = bin == run_bin ? run_length + 1 : 1;
      run_bin = bin;
    }
    if (run_length) atomicAdd(bins + run_bin, run_length);
    __syncthreads();
    if (threadIdx.x == 0) {
      if (shift == 24) {
        int count = 0;
        for (int bin = 0; bin < BINS; ++bin) count += bins[bin];
        rank = (count - 1) / 2;
      }
      int bin = 0;
      while (bin < BINS - 1 && rank >= bins[bin]) rank -= bins[bin++];
      settled = prefix << 8 | bin;
    }
    __syncthreads();
    prefix = settled;
  }
  low = -across_block(-low, Largest());
  high = across_block(high, Largest());
  if (threadIdx.x == 0) {
    const unsigned bits = prefix >> 31 ? prefix & ~(1u << 31) : ~prefix;
    float* line = summary + 3 * blockIdx.x;
    line[0] = low, line[2] = high;
    ((unsigned*)line)[1] = bits;
  }
}

// Every `step`th value, from the middle of the first cell, as [rows, lines, columns].
extern "C" __global__ void thin_depth(const Value* __restrict__ maps, int width, int height,
                                      int step, int columns, int lines, float* thinned) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= columns * lines) return;
  const int x = i % columns * step + step / 2, y = i / columns * step + step / 2;
  const Value value = maps[((long long)blockIdx.y * height + y) * width + x];
  thinned[(long long)blockIdx.y * columns * lines + i] = to_float(value);
}
