// Rotated NMS of the candidates of heads.cu. See Note [Rotated NMS] in videoinfer/util/oriented.py.
// One thread for each key; blockIdx.y is the row.
#include "oriented.cuh"

#define EPSILON 1e-7f

// The leading parameters of both kernels. An anchor's angle is among the output's fields.
#define ORIENTED_PARAMETERS                                                                     \
  const Roi *rows, const Candidate *candidates, int anchor_count, const Value *output,          \
      int row_step, int anchor_step, int angle_offset
#define ANGLE(anchor) \
  to_float(output[(long long)blockIdx.y * row_step + (anchor) * anchor_step + angle_offset])

// The covariance of points that are spread evenly over a box, and the root of its determinant.
struct Gaussian {
  float xx, yy, xy, root;
};

__device__ inline Gaussian gaussian_of(const Candidate& box, float angle) {
  const float width = box.x1 - box.x0, height = box.y1 - box.y0;
  const float along = width * width / 12.0f, across = height * height / 12.0f;
  // Unlike sinf and cosf, this needs no double precision.
  float s, c;
  sincospif(angle / 3.14159265f, &s, &c);
  return {along * c * c + across * s * s, along * s * s + across * c * c, (along - across) * c * s,
          fabsf(width * height) / 12.0f};
}

__device__ inline float bhattacharyya(const Gaussian& a, const Gaussian& b, float dx, float dy) {
  const float xx = a.xx + b.xx, yy = a.yy + b.yy, xy = a.xy + b.xy;
  const float determinant = fmaxf(xx * yy - xy * xy, 0.0f) + EPSILON;
  const float apart = (yy * dx * dx + xx * dy * dy - 2.0f * xy * dx * dy) / (4.0f * determinant);
  return apart + logf(determinant / (4.0f * a.root * b.root + EPSILON)) / 2.0f;
}

// The largest variance in any direction.
__device__ inline float spread_of(const Candidate& box) {
  const float side = fmaxf(fabsf(box.x1 - box.x0), fabsf(box.y1 - box.y0));
  return side * side / 12.0f;
}

// `kept` is `keys`, with zeros for the candidates that are suppressed.
extern "C" __global__ void suppress_rotated(ORIENTED_PARAMETERS, const Selection* selections,
                                            const Key* keys, Key* kept) {
  const int slot = blockIdx.x * blockDim.x + threadIdx.x, count = rows[blockIdx.y].candidate_count;
  if (slot >= count) return;
  const long long first = (long long)blockIdx.y * anchor_count;
  const Selection selection = selections[blockIdx.y];
  const Key key = keys[first + slot];
  const Candidate own = candidates[first + anchor_of(key)];
  const float angle = ANGLE(anchor_of(key));
  bool alive = isfinite(angle);
  if (selection.iou_limit < 1.0f) {
    const float hellinger = 1.0f - selection.iou_limit;
    const float limit = -logf(1.0f - hellinger * hellinger + EPSILON);
    const Gaussian gaussian = gaussian_of(own, angle);
    for (int i = 0; alive && i < count; ++i) {
      const Key other_key = keys[first + i];
      if (other_key <= key) continue;
      const Candidate other = candidates[first + anchor_of(other_key)];
      if (other.class_id != own.class_id && !selection.agnostic) continue;
      const float dx = (own.x0 + own.x1 - other.x0 - other.x1) / 2.0f;
      const float dy = (own.y0 + own.y1 - other.y0 - other.y1) / 2.0f;
      // Most pairs are too far apart at any angle.
      if (dx * dx + dy * dy > 4.0f * limit * (spread_of(own) + spread_of(other))) continue;
      const float other_angle = ANGLE(anchor_of(other_key));
      if (!isfinite(other_angle)) continue;
      alive = !(bhattacharyya(gaussian, gaussian_of(other, other_angle), dx, dy) < limit);
    }
  }
  kept[first + slot] = alive ? key : 0;
}

extern "C" __global__ void list_rotated(ORIENTED_PARAMETERS, const Key* kept, int max_objects,
                                        float* tables) {
  const int slot = blockIdx.x * blockDim.x + threadIdx.x;
  const long long first = (long long)blockIdx.y * anchor_count;
  float* line = ranked_line(kept + first, rows[blockIdx.y].candidate_count, slot, max_objects,
                            tables + (long long)blockIdx.y * (1 + max_objects) * LINE);
  if (!line) return;
  const int anchor = anchor_of(kept[first + slot]);
  const Candidate box = candidates[first + anchor];
  line[0] = (box.x0 + box.x1) / 2.0f, line[1] = (box.y0 + box.y1) / 2.0f;
  line[2] = box.x1 - box.x0, line[3] = box.y1 - box.y0;
  line[4] = box.score, line[5] = box.class_id, line[6] = ANGLE(anchor);
}
