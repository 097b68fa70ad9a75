// The class of each pixel, and how many pixels each class has.
#include "common.cuh"

#define STRIP 16

// Each thread takes a strip of STRIP pixels down a column; blockIdx.z is the row. Padding gets the
// label 0xffff. `counts` is [rows, class_count + 2], and must start at zero: after the classes come
// the pixels that have none, and those whose lone score is above `ceiling`.
template <class Reader>
__device__ inline void label_strip(const Roi* rows, Reader label_at, int class_count, int width,
                                   int height, float stretch_x, float stretch_y,
                                   unsigned short* labels, int* counts) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x;
  if (x >= width) return;
  const int* content = rows[blockIdx.z].content;
  labels += (long long)blockIdx.z * width * height;
  counts += blockIdx.z * (class_count + 2);
  const float input_x = (x + 0.5f) * stretch_x;

  // Neighbours mostly agree, so counting runs saves nearly all the atomic additions.
  int run_label = 0, run_length = 0;
  for (int y = blockIdx.y * STRIP; y < height && y < (blockIdx.y + 1) * STRIP; ++y) {
    const float input_y = (y + 0.5f) * stretch_y;
    int label = 0xffff;
    if (input_x >= content[0] && input_x < content[2] && input_y >= content[1] &&
        input_y < content[3]) {
      label = label_at(y * width + x);
      if (label != run_label && run_length) atomicAdd(counts + run_label, run_length);
      run_length = label == run_label ? run_length + 1 : 1;
      run_label = label;
    }
    labels[y * width + x] = label;
  }
  if (run_length) atomicAdd(counts + run_label, run_length);
}

// From scores for each class. A lone class is there above the threshold.
extern "C" __global__ void label_pixels(const Roi* __restrict__ rows,
                                        const Value* __restrict__ scores, int class_count,
                                        int width, int height, float stretch_x, float stretch_y,
                                        unsigned short* labels, int* counts,
                                        const Selection* selections, int channels_last,
                                        float ceiling) {
  const float threshold = selections[blockIdx.z].threshold;
  const long long area = (long long)width * height;
  const long long class_step = channels_last ? 1 : area, pixel_step = channels_last ? class_count : 1;
  const Value* own = scores + blockIdx.z * class_count * area;
  const auto best_class = [=](int index) {
    const Value* pixel = own + index * pixel_step;
    float best = to_float(pixel[0]);
    int label = class_count > 1 ? 0 : best > ceiling ? 2 : !(best > threshold);
#pragma unroll 4
    for (int c = 1; c < class_count; ++c) {
      const float score = to_float(pixel[c * class_step]);
      if (score > best) best = score, label = c;
    }
    return label;
  };
  label_strip(rows, best_class, class_count, width, height, stretch_x, stretch_y, labels, counts);
}

// From class numbers, which are integers of `bytes`, or Values if that is 0. A lone class is
// wherever they are not zero.
extern "C" __global__ void count_labels(const Roi* __restrict__ rows, const void* __restrict__ map,
                                        int class_count, int width, int height, float stretch_x,
                                        float stretch_y, unsigned short* labels, int* counts,
                                        int bytes) {
  const long long first = (long long)blockIdx.z * width * height;
  const auto given_class = [=](int index) {
    const long long at = first + index;
    const float number = bytes == 1   ? (float)((const unsigned char*)map)[at]
                         : bytes == 2 ? (float)((const short*)map)[at]
                         : bytes == 4 ? (float)((const int*)map)[at]
                         : bytes == 8 ? (float)((const long long*)map)[at]
                                      : rintf(to_float(((const Value*)map)[at]));
    if (class_count == 1) return (int)!(number > 0.0f);
    return number >= 0.0f && number < class_count ? (int)number : class_count;
  };
  label_strip(rows, given_class, class_count, width, height, stretch_x, stretch_y, labels, counts);
}
