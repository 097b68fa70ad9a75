// The peak of each heat map, to a fraction of a cell. tasks/top_down.py is the CPU reference.
#define THREADS 128
#include "reduce.cuh"

enum Refinement { NONE, QUARTER, DARK };
#define BLUR_RADIUS 5
#define BLUR_SIGMA 0.8f

struct HeatMap {
  const Value* values;
  int width, height, step;

  __device__ float at(int x, int y) const { return to_float(values[(y * width + x) * step]); }

  // The logarithm of its Gaussian blur, for which the map is mirrored at its edges.
  __device__ float smoothed(int x, int y) const {
    x = max(min(x, width - 1), 0), y = max(min(y, height - 1), 0);
    float sum = 0.0f, total = 0.0f;
    for (int j = -BLUR_RADIUS; j <= BLUR_RADIUS; ++j) {
      for (int i = -BLUR_RADIUS; i <= BLUR_RADIUS; ++i) {
        const float weight = expf(-(i * i + j * j) / (2.0f * BLUR_SIGMA * BLUR_SIGMA));
        sum += weight * at(mirrored(x + i, width), mirrored(y + j, height));
        total += weight;
      }
    }
    return logf(clamp_to(sum / total, 0.001f, 50.0f));
  }

  __device__ static int mirrored(int place, int length) {
    place = (place % (2 * length) + 2 * length) % (2 * length);
    return place < length ? place : 2 * length - 1 - place;
  }
};

__device__ inline float quarter_towards(float rise) { return 0.25f * ((rise > 0.0f) - (rise < 0.0f)); }

// One block for each map: blockIdx.x is the keypoint and blockIdx.y the row. `peaks` is
// [rows, count, 3]: x and y in cells, and the peak's value. A vector is a map of height 1.
extern "C" __global__ void find_peaks(const Value* __restrict__ maps, int count, int width,
                                      int height, int channels_last, int refinement, float* peaks) {
  __shared__ float around[9];
  const int area = width * height;
  maps += (long long)blockIdx.y * count * area + blockIdx.x * (channels_last ? 1 : area);
  const HeatMap map = {maps, width, height, channels_last ? count : 1};
  Key best = 0;
  for (int i = threadIdx.x; i < area; i += THREADS) {
    // Adding zero makes -0 equal to 0.
    best = Largest()(best, signed_key(to_float(maps[i * map.step]) + 0.0f, i));
  }
  const int peak = anchor_of(across_block(best, Largest())), x = peak % width, y = peak / width;
  if (refinement == DARK && threadIdx.x < 9) {
    around[threadIdx.x] = map.smoothed(x + (int)threadIdx.x % 3 - 1, y + (int)threadIdx.x / 3 - 1);
  }
  __syncthreads();
  if (threadIdx.x) return;

  float across = 0.0f, down = 0.0f;
  if (refinement == QUARTER && x > 1 && x < width - 1 && y > 1 && y < height - 1) {
    across = quarter_towards(map.at(x + 1, y) - map.at(x - 1, y));
    down = quarter_towards(map.at(x, y + 1) - map.at(x, y - 1));
  } else if (refinement == DARK) {
    // One step of Newton's method.
    const float centre = around[4], dx = (around[5] - around[3]) / 2, dy = (around[7] - around[1]) / 2;
    const float xx = (around[5] - centre) + (around[3] - centre);
    const float yy = (around[7] - centre) + (around[1] - centre);
    const float xy = ((around[8] - centre) + (around[0] - centre) - xx - yy) / 2;
    const float determinant = xx * yy - xy * xy;
    if (fabsf(determinant) > 1e-12f) {
      across = (xy * dy - yy * dx) / determinant, down = (xy * dx - xx * dy) / determinant;
    }
  }
  float* line = peaks + 3 * ((long long)blockIdx.y * count + blockIdx.x);
  line[0] = clamp_to(x + across, -1.0f, width), line[1] = clamp_to(y + down, -1.0f, height);
  line[2] = map.at(x, y);
}
