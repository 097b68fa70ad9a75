// Wide depthwise convolutions, apart from convolution.cu so that only their users compile them.
#include "common.cuh"
#include "layer.cuh"

// The side of the square of one channel's results that a thread of `depthwise_7x7` takes.
#define SQUARE 7

// ConvNeXt's window, without stride or dilation. Weights are [7, 7, channels rounded up to a group].
extern "C" __global__ void depthwise_7x7(const Layer layer) {
  const unsigned index = blockIdx.x * THREADS + threadIdx.x, channel = index % layer.in_channels;
  const unsigned square = index / layer.in_channels, across = (layer.out_width + SQUARE - 1) / SQUARE;
  const int top = square / across * SQUARE, left = square % across * SQUARE;
  if (top >= layer.out_height) return;
  const char* block = layer.blocks[blockIdx.z];
  const Value* filter = (const Value*)(block + layer.weight_at) + channel;
  const float bias = layer.bias_at < 0 ? 0.0f : to_float(((const Value*)(block + layer.bias_at))[channel]);
  float weights[49], sums[SQUARE][SQUARE];
#pragma unroll
  for (int i = 0; i < 49; ++i) weights[i] = to_float(filter[i * ((layer.in_channels + 7) / 8 * 8)]);
#pragma unroll
  for (int i = 0; i < SQUARE * SQUARE; ++i) sums[i / SQUARE][i % SQUARE] = bias;

  const Group* input = layer.input + (long long)blockIdx.z * layer.in_pitches[0];
  const int corner = (top - layer.padding[0]) * layer.in_pitches[1] +
                     (left - layer.padding[1]) * layer.in_pitches[2];
#pragma unroll
  for (int line = 0; line < SQUARE + 6; ++line) {
    const char* first = (const char*)((const Value*)(input + (corner + line * layer.in_pitches[1])) + channel);
    float values[SQUARE + 6];
#pragma unroll
    for (int i = 0; i < SQUARE + 6; ++i) {
      const bool is_read = layer.is_inside(top + line - layer.padding[0], left + i - layer.padding[1]);
      values[i] = to_float(is_read ? *(const Value*)(first + (unsigned)(16 * i * layer.in_pitches[2])) : 0);
    }
#pragma unroll
    for (int tap = 0; tap < 49; ++tap) {
      if (line - tap / 7 < 0 || line - tap / 7 >= SQUARE) continue;
#pragma unroll
      for (int i = 0; i < SQUARE; ++i) sums[line - tap / 7][i] += values[i + tap % 7] * weights[tap];
    }
  }

  Value* output = (Value*)(layer.output + (long long)blockIdx.z * layer.out_pitches[0]) + channel;
#pragma unroll
  for (int line = 0; line < SQUARE; ++line) {
    layer.epilogue.activate<false>(sums[line]);
#pragma unroll
    for (int i = 0; i < SQUARE; ++i) {
      if (top + line >= layer.out_height || left + i >= layer.out_width) continue;
      output[8 * ((top + line) * layer.out_pitches[1] + (left + i) * layer.out_pitches[2])] =
          to_value(sums[line][i]);
    }
  }
}
