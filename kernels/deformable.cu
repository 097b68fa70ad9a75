// Deformable attention: each head of each query sums points of several maps, by their weights.
#include "common.cuh"
#include "group.cuh"

#define MAX_LEVELS 4

// videoinfer/engines/torch/fusion/deformable.py packs these structs and must change with them.
struct Level {
  const Group* map;
  const float* grid;  // x and y, from -1 to 1
  int map_steps[4];   // groups from one row, head, line and pixel to the next
  int grid_steps[5];  // values from one row, head, query, point and coordinate to the next
  int height, width, points;  // a level that is not used has no points
};

struct Sampling {
  Level levels[MAX_LEVELS];
  const Value* weights;
  int weight_steps[4];  // values from one row, head, query and point to the next
  int queries, heads, depth;
  int aligns_corners;  // whether -1 and 1 are the centres of the outer pixels, not their edges
};

__device__ inline float to_pixels(float place, int size, int aligns_corners) {
  return aligns_corners ? (place + 1.0f) * 0.5f * (size - 1) : ((place + 1.0f) * size - 1.0f) * 0.5f;
}

// A thread gives one group of the target, which is [rows, queries, heads, depth]. Samples are
// bilinear, with zeros around the map.
extern "C" __global__ void sum_samples(Group* target, int count, const Sampling sampling) {
  const unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= (unsigned)count) return;
  const unsigned slot = index / sampling.depth, line = slot / sampling.heads;
  const long long head = slot % sampling.heads, query = line % sampling.queries;
  const long long row = line / sampling.queries;
  const Value* weight = sampling.weights + row * sampling.weight_steps[0] +
                        head * sampling.weight_steps[1] + query * sampling.weight_steps[2];
  float sums[8] = {};
#pragma unroll
  for (int i = 0; i < MAX_LEVELS; ++i) {
    const Level& level = sampling.levels[i];
    const Group* map =
        level.map + row * level.map_steps[0] + head * level.map_steps[1] + index % sampling.depth;
    const float* place = level.grid + row * level.grid_steps[0] + head * level.grid_steps[1] +
                         query * level.grid_steps[2];
    for (int point = 0; point < level.points; ++point) {
      const float x = to_pixels(place[0], level.width, sampling.aligns_corners);
      const float y = to_pixels(place[level.grid_steps[4]], level.height, sampling.aligns_corners);
      const float share = to_float(*weight), left = floorf(x), top = floorf(y);
      place += level.grid_steps[3], weight += sampling.weight_steps[3];
      if (!(x > -1.0f && x < level.width && y > -1.0f && y < level.height)) continue;
      // All four are loaded before any is needed.
      Group corners[4] = {};
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const int column = (int)left + k % 2, down = (int)top + k / 2;
        if ((unsigned)column < (unsigned)level.width && (unsigned)down < (unsigned)level.height) {
          corners[k] = map[down * level.map_steps[2] + column * level.map_steps[3]];
        }
      }
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const float part =
            share * (k % 2 ? x - left : 1.0f - (x - left)) * (k / 2 ? y - top : 1.0f - (y - top));
#pragma unroll
        for (int c = 0; c < 8; ++c) sums[c] += part * to_float(corners[k].values[c]);
      }
    }
  }
  Group result;
#pragma unroll
  for (int c = 0; c < 8; ++c) result.values[c] = to_value(sums[c]);
  target[index] = result;
}
