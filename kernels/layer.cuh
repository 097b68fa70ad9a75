// A convolution in which each row of the batch has weights of its own. blockIdx.z is the row.
#include "epilogue.cuh"

#define THREADS 128

// videoinfer/engines/torch/convolution.py packs this struct and must change with it.
struct Layer {
  const char* const* blocks;  // for each row, the address of its model's weights
  const Group* input;
  Group* output;
  const Group* residual;  // if not null, `convolve` adds it after the activation
  long long weight_at, bias_at;  // bytes into a block; bias_at is negative if there is no bias
  Key width_reciprocal;          // 2^40 / out_width, rounded up
  // Groups from one row, line and pixel to the next.
  int in_pitches[3], out_pitches[3], residual_pitches[3];
  int in_channels, in_height, in_width;
  int out_channels, out_height, out_width;
  int kernel[2], stride[2], dilation[2], padding[2];  // down, then across
  Epilogue epilogue;

  __device__ int line_of(int pixel) const { return (Key)pixel * width_reciprocal >> 40; }

  __device__ bool is_inside(int y, int x) const {
    return (unsigned)y < (unsigned)in_height && (unsigned)x < (unsigned)in_width;
  }
};
