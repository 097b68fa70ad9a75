// The best class at each step of a CTC output. One block of THREADS for each step; blockIdx.y is
// the row.
#define THREADS 128
#include "reduce.cuh"

// `best` is [rows, steps, 2]: the probability and the number of the best wanted class.
extern "C" __global__ void best_characters(const Value* output, const Selection* selections,
                                           int step_count, int class_count, int classes_first,
                                           int has_logits, float* best) {
  const unsigned char* wanted = selections[blockIdx.y].wanted;
  if (!wanted) return;  // The row is padding.
  const int stride = classes_first ? step_count : 1;
  const Value* values = output + (long long)blockIdx.y * step_count * class_count +
                        blockIdx.x * (classes_first ? 1 : class_count);
  Key key = 0;
  float peak = to_float(values[0]);
  for (int c = threadIdx.x; c < class_count; c += THREADS) {
    const float value = to_float(values[c * stride]);
    peak = fmaxf(peak, value);
    if (wanted[c]) key = Largest()(key, signed_key(value, c));
  }
  const int chosen = anchor_of(across_block(key, Largest()));
  float score = to_float(values[chosen * stride]);
  if (has_logits) {
    peak = across_block(peak, Largest());
    float total = 0.0f;
    for (int c = threadIdx.x; c < class_count; c += THREADS) {
      total += expf(to_float(values[c * stride]) - peak);
    }
    score = expf(score - peak) / across_block(total, Sum());
  }
  if (threadIdx.x == 0) {
    float* line = best + ((long long)blockIdx.y * step_count + blockIdx.x) * 2;
    line[0] = score, line[1] = chosen;
  }
}
