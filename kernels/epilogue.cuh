// The epilogue: what follows a layer's sums and bias in the same kernel.
#include "group.cuh"

#define SILU 1
#define CURVED 2

// videoinfer/engines/torch/kernels/epilogue.py packs this struct and must change with it.
struct Epilogue {
  // SILU gives x sigmoid(x), and CURVED gives x sigmoid(p(x)), as each kind of GELU is.
  int gate;
  float curve[5];  // p's coefficients of x, x^3, x^5, x^7 and x^9
  float low, high;
  float floor;  // a further lower bound, after the residual

  __device__ float curved(float x) const {
    const float square = x * x;
    float sum = curve[4];
#pragma unroll
    for (int i = 3; i >= 0; --i) sum = sum * square + curve[i];
    return sum * x;
  }

  // All that comes before the residual. A kernel that is never given CURVED is smaller without it.
  template <bool HasCurves = true, int Count>
  __device__ void activate(float (&sums)[Count]) const {
    if (gate == SILU) {
#pragma unroll
      for (int i = 0; i < Count; ++i) sums[i] *= quick_sigmoid(sums[i]);
    } else if (HasCurves && gate == CURVED) {
#pragma unroll
      for (int i = 0; i < Count; ++i) sums[i] *= quick_sigmoid(curved(sums[i]));
    }
#pragma unroll
    for (int i = 0; i < Count; ++i) sums[i] = at_most(at_least(sums[i], low), high);
  }

  __device__ float with_residual(float sum, Value residual) const {
    return at_least(sum + to_float(residual), floor);
  }

#if __CUDA_ARCH__ >= 800
  // Good to a few units in fp32's last place.
  __device__ static float quick_sigmoid(float value) {
    value *= -1.442695041f;
    asm("ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 0f3F800000; rcp.approx.ftz.f32 %0, %0;"
        : "+f"(value));
    return value;
  }
  // Unlike fmaxf and fminf, these let NaN stay NaN.
  __device__ static float at_least(float value, float bound) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(bound));
    return value;
  }
  __device__ static float at_most(float value, float bound) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(bound));
    return value;
  }
#else
  __device__ static float quick_sigmoid(float value) { return sigmoid(value); }
  __device__ static float at_least(float value, float bound) { return value < bound ? bound : value; }
  __device__ static float at_most(float value, float bound) { return value > bound ? bound : value; }
#endif
};
