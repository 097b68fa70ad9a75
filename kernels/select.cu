// Exact greedy NMS, which also maps the boxes that it keeps from input pixels to the frame.
#include "common.cuh"

__device__ inline bool suppresses(const Candidate& a, const Candidate& b, const Selection& selection) {
  if (a.class_id != b.class_id && !selection.agnostic) return false;
  const float across = fmaxf(fminf(a.x1, b.x1) - fmaxf(a.x0, b.x0), 0.0f);
  const float down = fmaxf(fminf(a.y1, b.y1) - fmaxf(a.y0, b.y0), 0.0f);
  const float shared = across * down;
  const float both = (a.x1 - a.x0) * (a.y1 - a.y0) + (b.x1 - b.x0) * (b.y1 - b.y0) - shared;
  return shared > 0.0f && shared > selection.iou_limit * both;
}

// One block for each row. Each round strikes out what the last winner suppresses and finds the
// best that is left, so nothing is sorted and the cost follows the number of objects kept.
extern "C" __global__ void select_objects(const Roi* rows, Key* keys, const Candidate* candidates,
                                          const Selection* selections, int anchor_count,
                                          int max_objects, float* tables) {
  __shared__ Key best;
  const Roi& row = rows[blockIdx.x];
  const Selection selection = selections[blockIdx.x];
  keys += (long long)blockIdx.x * anchor_count;
  candidates += (long long)blockIdx.x * anchor_count;
  float* table = tables + (long long)blockIdx.x * (1 + max_objects) * LINE;

  Key winner_key = 0;
  Candidate winner = {};
  int kept = 0;
  while (true) {
    if (threadIdx.x == 0) best = 0;
    __syncthreads();
    Key own_best = 0;
    for (int i = threadIdx.x; i < row.candidate_count; i += blockDim.x) {
      const Key key = keys[i];
      if (!key) continue;
      if (kept && (key == winner_key || suppresses(winner, candidates[anchor_of(key)], selection))) {
        keys[i] = 0;
      } else if (key > own_best) {
        own_best = key;
      }
    }
    if (own_best) atomicMax(&best, own_best);
    __syncthreads();
    winner_key = best;
    __syncthreads();
    if (!winner_key || kept == max_objects) break;

    winner = candidates[anchor_of(winner_key)];
    ++kept;
    if (threadIdx.x == 0) {
      const float corners[4] = {winner.x0, winner.y0, winner.x1, winner.y1};
      float* line = table + LINE * kept;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int axis = i & 1;
        const float position = corners[i] * row.to_frame[axis] + row.to_frame[2 + axis];
        line[i] = clamp_to(position, row.region[axis], row.region[2 + axis]);
      }
      line[4] = winner.score;
      line[5] = winner.class_id;
      line[6] = anchor_of(winner_key);
    }
  }
  if (threadIdx.x == 0) table[0] = kept, table[1] = winner_key != 0;
}
