// Outputs that are one vector for each image: class scores and embeddings.
// One block of THREADS for each row.
#include "common.cuh"

#define THREADS 128

struct Sum {
  __device__ float operator()(float a, float b) const { return a + b; }
};
struct Largest {
  template <class T>
  __device__ T operator()(T a, T b) const { return a > b ? a : b; }
};

// Every thread of the block gets the result, which does not depend on timing.
template <class T, class Combine>
__device__ T across_block(T value, Combine combine) {
  __shared__ T slots[THREADS];
  slots[threadIdx.x] = value;
  __syncthreads();
  for (int half = THREADS / 2; half; half /= 2) {
    if (threadIdx.x < half) slots[threadIdx.x] = combine(slots[threadIdx.x], slots[threadIdx.x + half]);
    __syncthreads();
  }
  const T result = slots[0];
  __syncthreads();
  return result;
}

// Like make_key, for numbers of either sign.
__device__ inline Key signed_key(float value, int index) {
  const unsigned bits = __float_as_uint(value);
  return (Key)(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~(unsigned)index;
}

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
