// The best class of each pixel, and how many pixels each class has.
#include "common.cuh"

#define STRIP 16

// Each thread takes a strip of STRIP pixels down a column of [classes, height, width]; blockIdx.z
// is the row. With one channel, the class is 0 above the threshold and otherwise 1, for "nothing".
// Padding gets the label 0xffff. `counts` is [rows, classes + 1], and must start at zero.
extern "C" __global__ void label_pixels(const Roi* __restrict__ rows,
                                        const Value* __restrict__ scores, int class_count,
                                        int width, int height, float stretch_x, float stretch_y,
                                        const Selection* selections, unsigned short* labels,
                                        int* counts) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x;
  if (x >= width) return;
  const int* content = rows[blockIdx.z].content;
  const float threshold = selections[blockIdx.z].threshold;
  const long long area = (long long)width * height;
  scores += blockIdx.z * class_count * area;
  counts += blockIdx.z * (class_count + 1);
  const float input_x = (x + 0.5f) * stretch_x;

  // Neighbours mostly agree, so counting runs saves nearly all the atomic additions.
  int run_label = 0, run_length = 0;
  for (int y = blockIdx.y * STRIP; y < height && y < (blockIdx.y + 1) * STRIP; ++y) {
    const float input_y = (y + 0.5f) * stretch_y;
    int label = 0xffff;
    if (input_x >= content[0] && input_x < content[2] && input_y >= content[1] &&
        input_y < content[3]) {
      const Value* pixel = scores + y * width + x;
      float best = to_float(pixel[0]);
      label = class_count == 1 && !(best > threshold);
#pragma unroll 4
      for (int c = 1; c < class_count; ++c) {
        const float score = to_float(pixel[c * area]);
        if (score > best) best = score, label = c;
      }
      if (label != run_label && run_length) atomicAdd(counts + run_label, run_length);
      run_length = label == run_label ? run_length + 1 : 1;
      run_label = label;
    }
    labels[blockIdx.z * area + y * width + x] = label;
  }
  if (run_length) atomicAdd(counts + run_label, run_length);
}
