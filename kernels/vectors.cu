// Outputs that are one vector for each image: class scores and embeddings.
// One block of THREADS for each row.
#define THREADS 128
#include "reduce.cuh"

// `top` is [rows, top_k, 2]: score and class of the best wanted classes, or class -1 past the last.
// `activation` is 0 for none, 1 for a softmax and 2 for a sigmoid.
extern "C" __global__ void top_classes(const Value* output, const Selection* selections,
                                       int class_count, int activation, int top_k, float* top) {
  const Value* logits = output + (long long)blockIdx.x * class_count;
  const unsigned char* wanted = selections[blockIdx.x].wanted;
  if (!wanted) return;  // The row is padding.
  float peak = to_float(logits[0]), total = 0.0f;
  if (activation == 1) {
    for (int c = threadIdx.x; c < class_count; c += THREADS) peak = fmaxf(peak, to_float(logits[c]));
    peak = across_block(peak, Largest());
    for (int c = threadIdx.x; c < class_count; c += THREADS) total += expf(to_float(logits[c]) - peak);
    total = across_block(total, Sum());
  }
  Key previous = ~(Key)0;
  for (int rank = 0; rank < top_k; ++rank) {
    Key best = 0;
    for (int c = threadIdx.x; c < class_count; c += THREADS) {
      const Key key = signed_key(to_float(logits[c]), c);
      if (wanted[c] && key < previous && key > best) best = key;
    }
    previous = across_block(best, Largest());
    if (threadIdx.x == 0) {
      const float logit = previous ? to_float(logits[anchor_of(previous)]) : 0.0f;
      float* line = top + ((long long)blockIdx.x * top_k + rank) * 2;
      line[0] = activation == 1 ? expf(logit - peak) / total : activation == 2 ? sigmoid(logit) : logit;
      line[1] = previous ? anchor_of(previous) : -1;
    }
  }
}

extern "C" __global__ void normalize_vectors(const Value* output, int length, float* vectors) {
  const long long first = (long long)blockIdx.x * length;
  float squares = 0.0f;
  for (int i = threadIdx.x; i < length; i += THREADS) {
    squares += to_float(output[first + i]) * to_float(output[first + i]);
  }
  const float norm = fmaxf(sqrtf(across_block(squares, Sum())), 1e-12f);
  for (int i = threadIdx.x; i < length; i += THREADS) {
    vectors[first + i] = to_float(output[first + i]) / norm;
  }
}
