// Keypoints and masks, for the objects that survived NMS alone.
// blockIdx.x is the object and blockIdx.y the row.
#include "common.cuh"

// The leading parameters of both kernels, as InstanceTask passes them. An anchor's extra fields
// start at `first_extra`, and the strides count elements of `output`.
#define INSTANCE_PARAMETERS                                                                \
  const Roi *rows, const float *tables, int max_objects, const Value *output, int row_stride, \
      int anchor_stride, int field_stride, int first_extra
#define THIS_LINE (tables + ((long long)blockIdx.y * (1 + max_objects) + 1 + blockIdx.x) * LINE)
#define IS_PAST_LAST_OBJECT (blockIdx.x >= tables[(long long)blockIdx.y * (1 + max_objects) * LINE])
#define THESE_EXTRAS                                                                 \
  (output + (long long)blockIdx.y * row_stride + (int)THIS_LINE[6] * anchor_stride + \
   first_extra * field_stride)

// `keypoints` is [rows, max_objects, count, 3]: x and y in the frame, and a score.
extern "C" __global__ void gather_keypoints(INSTANCE_PARAMETERS, int count, int depth,
                                            float scale_x, float scale_y, float* keypoints) {
  if (IS_PAST_LAST_OBJECT) return;
  const float* to_frame = rows[blockIdx.y].to_frame;
  for (int k = threadIdx.x; k < count; k += blockDim.x) {
    const Value* point = THESE_EXTRAS + k * depth * field_stride;
    float* target = keypoints + (((long long)blockIdx.y * max_objects + blockIdx.x) * count + k) * 3;
    target[0] = to_float(point[0]) * scale_x * to_frame[0] + to_frame[2];
    target[1] = to_float(point[field_stride]) * scale_y * to_frame[1] + to_frame[3];
    target[2] = depth == 3 ? to_float(point[2 * field_stride]) : 1.0f;
  }
}

#define MASK_THREADS 128
#define MAX_PROTOTYPES 256

// One object's mask: its mix of the prototypes, sampled bilinearly at each pixel of the frame.
struct Mask {
  const float* mix;
  const Value* prototypes;
  int depth, width, height;
  float scale_x, offset_x, scale_y, offset_y;  // from a frame pixel to a prototype position
  int top, bottom, frame_height;

  __device__ float logit(int left, float across, int y) const {
    const Value* at = prototypes + y * width + left;
    const int next = left + 1 < width;
    float near = 0.0f, far = 0.0f;
    for (int p = 0; p < depth; ++p, at += width * height) {
      near += mix[p] * to_float(at[0]);
      far += mix[p] * to_float(at[next]);
    }
    return near + (far - near) * across;
  }

  // Counts the places where column x enters or leaves the mask, and lists them if asked.
  __device__ int trace(int x, int* toggles) const {
    const float u = clamp_to(x * scale_x + offset_x, 0.0f, width - 1);
    const int left = (int)u;
    int count = 0, cell = -2;
    float above = 0.0f, below = 0.0f;
    for (int y = top; y <= bottom; ++y) {
      const float v = clamp_to(y * scale_y + offset_y, 0.0f, height - 1);
      if ((int)v != cell) {
        above = (int)v == cell + 1 ? below : logit(left, u - left, (int)v);
        cell = (int)v;
        below = logit(left, u - left, cell + 1 < height ? cell + 1 : cell);
      }
      const bool inside = y < bottom && above + (below - above) * (v - cell) > 0.0f;
      if (inside != (count & 1)) {
        if (toggles) toggles[count] = x * frame_height + y;
        ++count;
      }
    }
    return count;
  }
};

// Writes each mask as the column-major positions at which it turns on and off, which is nearly
// COCO's RLE, so that no bitmap is ever made. `spans` is [1 + rows * max_objects, 2]: first the
// total number of toggles, which must start at zero, then each object's start and count in
// `toggles`. What does not fit in `capacity` is left out, and the caller tries again with more.
extern "C" __global__ void trace_masks(INSTANCE_PARAMETERS, const Value* prototypes, int depth,
                                       int width, int height, float shrink_x, float shrink_y,
                                       int* spans, int* toggles, int capacity) {
  if (IS_PAST_LAST_OBJECT) return;
  __shared__ float mix[MAX_PROTOTYPES];
  __shared__ int starts[MASK_THREADS];
  __shared__ bool fits;
  for (int p = threadIdx.x; p < depth; p += MASK_THREADS) {
    mix[p] = to_float(THESE_EXTRAS[p * field_stride]);
  }
  __syncthreads();

  const Roi& row = rows[blockIdx.y];
  const float* line = THIS_LINE;
  const float scale_x = shrink_x / row.to_frame[0], scale_y = shrink_y / row.to_frame[1];
  const Mask mask = {mix,
                     prototypes + (long long)blockIdx.y * depth * width * height,
                     depth,
                     width,
                     height,
                     scale_x,
                     (0.5f - row.to_frame[2]) * scale_x - 0.5f,
                     scale_y,
                     (0.5f - row.to_frame[3]) * scale_y - 0.5f,
                     (int)rintf(line[1]),
                     (int)rintf(line[3]),
                     row.frame_size[1]};
  // Each thread takes neighbouring columns, so that its toggles are one run of the list.
  const int left = (int)rintf(line[0]), right = (int)rintf(line[2]);
  const int share = (right - left + MASK_THREADS - 1) / MASK_THREADS;
  const int first = left + threadIdx.x * share, end = first + share < right ? first + share : right;

  int count = 0;
  for (int x = first; x < end; ++x) count += mask.trace(x, nullptr);
  starts[threadIdx.x] = count;
  __syncthreads();
  if (threadIdx.x == 0) {
    int total = 0;
    for (int i = 0; i < MASK_THREADS; ++i) total += starts[i];
    int* span = spans + 2 * (1 + blockIdx.y * max_objects + blockIdx.x);
    int next = span[0] = atomicAdd(spans, total);
    span[1] = total;
    fits = next >= 0 && next <= capacity - total;
    for (int i = 0; i < MASK_THREADS; ++i) {
      const int own = starts[i];
      starts[i] = next;
      next += own;
    }
  }
  __syncthreads();
  if (!fits) return;
  int* target = toggles + starts[threadIdx.x];
  for (int x = first; x < end; ++x) target += mask.trace(x, target);
}
