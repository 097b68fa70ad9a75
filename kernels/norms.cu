// Layer norm, with the residual that comes before it.
#include "common.cuh"
#include "group.cuh"

#define THREADS 256
// The groups that a thread holds.
#define HELD 4

// The sum of `value` over each `lanes` neighbouring threads.
__device__ inline float line_sum(float value, float* parts, int lanes) {
  parts[threadIdx.x] = value;
  __syncthreads();
  const float* first = parts + threadIdx.x / lanes * lanes;
  float sum = 0.0f;
#pragma unroll 4
  for (int lane = 0; lane < lanes; ++lane) sum += first[lane];
  return sum;
}

// Each line has `depth` groups, which `lanes` threads share. If `residual` is not null it is added
// first, and that sum is kept in `total` unless that is null. `biases` may be null.
extern "C" __global__ void layer_norm(Group* target, int lines, int depth, int lanes,
                                      const Group* source, const Group* residual, Group* total,
                                      const Group* scales, const Group* biases, float epsilon) {
  __shared__ float parts[2][THREADS];
  const int lane = threadIdx.x % lanes, block_lines = THREADS / lanes;
  const long long line = (long long)blockIdx.x * block_lines + threadIdx.x / lanes;
  const long long start = line * depth;
  // Threads without a line still come to the barriers.
  const int end = line < lines && threadIdx.x < block_lines * lanes ? depth : 0;

  Group held[HELD] = {}, added[HELD] = {};
#pragma unroll
  for (int i = 0; i < HELD; ++i) {
    if (lane + i * lanes < end) held[i] = source[start + lane + i * lanes];
    if (lane + i * lanes < end && residual) added[i] = residual[start + lane + i * lanes];
  }
  float values[HELD][8], sum = 0.0f;
#pragma unroll
  for (int i = 0; i < HELD; ++i) {
    if (residual) {
#pragma unroll
      for (int c = 0; c < 8; ++c) {
        held[i].values[c] = to_value(to_float(held[i].values[c]) + to_float(added[i].values[c]));
      }
      if (lane + i * lanes < end && total) total[start + lane + i * lanes] = held[i];
    }
#pragma unroll
    for (int c = 0; c < 8; ++c) sum += values[i][c] = to_float(held[i].values[c]);
  }
  const float mean = line_sum(sum, parts[0], end ? lanes : 1) / (8 * depth);

  float squares = 0.0f;
#pragma unroll
  for (int i = 0; i < HELD; ++i) {
    if (lane + i * lanes >= end) break;
#pragma unroll
    for (int c = 0; c < 8; ++c) values[i][c] -= mean, squares += values[i][c] * values[i][c];
  }
  const float variance = line_sum(squares, parts[1], end ? lanes : 1) / (8 * depth);
  const float gain = 1.0f / sqrtf(variance + epsilon);

#pragma unroll
  for (int i = 0; i < HELD; ++i) {
    if (lane + i * lanes >= end) break;
    const Group scale = scales[lane + i * lanes];
    Group bias = {}, result;
    if (biases) bias = biases[lane + i * lanes];
#pragma unroll
    for (int c = 0; c < 8; ++c) {
      result.values[c] =
          to_value(values[i][c] * gain * to_float(scale.values[c]) + to_float(bias.values[c]));
    }
    target[start + lane + i * lanes] = result;
  }
}
