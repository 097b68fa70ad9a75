// Combining a value from each thread of a block. Define THREADS, a power of two, first.
#include "common.cuh"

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

// They are in the order of the numbers, whatever their signs.
__device__ inline unsigned ordered_bits(float value) {
  const unsigned bits = __float_as_uint(value);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

// Like make_key, for numbers of either sign.
__device__ inline Key signed_key(float value, int index) {
  return (Key)ordered_bits(value) << 32 | ~(unsigned)index;
}
