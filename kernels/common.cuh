// Shared by all kernels. They are written for CUDA and HIP: no system headers, no assumed warp
// size, and no double-precision literals, which consumer GPUs run 64 times slower.

typedef unsigned long long Key;

// The element type of the model's tensors.
#if !HALF_VALUES
typedef float Value;
__device__ inline float to_float(Value value) { return value; }
__device__ inline Value to_value(float number) { return number; }
#elif defined(__CUDA_ARCH__)
typedef unsigned short Value;
__device__ inline float to_float(Value value) {
  float number;
  asm("cvt.f32.f16 %0, %1;" : "=f"(number) : "h"(value));
  return number;
}
__device__ inline Value to_value(float number) {
  Value value;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(value) : "f"(number));
  return value;
}
#else
typedef _Float16 Value;
__device__ inline float to_float(Value value) { return (float)value; }
__device__ inline Value to_value(float number) { return (Value)number; }
#endif

// The bits of a row's `effects`. Ordinary video has none. Kernels that read pixels have a variant
// `_with_effects`: a branch would cost ordinary video registers, and so threads.
#define INTERLACED 1
#define PQ 2
#define HLG 4
#define OBLIQUE 8  // not rotated by right angles, so the frame's corners lie outside the picture

// One row of a batch: a picture, and where it goes in the model's input.
// videoinfer/models/preprocess.py packs this struct and must change with it.
struct Roi {
  const unsigned char* planes[3];  // unused ones are null
  int pitches[3];                  // bytes
  int candidate_count;             // uploaded as zero, counted up by the heads
  int component_plane[3];          // for Y, Cb, Cr or R, G, B
  int component_offset[3];         // bytes into a pixel
  int component_step[3];           // bytes from pixel to pixel
  int sample_bytes;
  int chroma_shift[2];
  int stored_bounds[4];  // x0, y0, x1, y1 of the stored pixels that may be read
  int content[4];        // x0, y0, x1, y1 of the input pixels that are not padding
  int frame_size[2];     // width and height, upright
  float to_stored[6];    // input position to stored position
  float to_rgb[12];
  float to_frame[4];  // input position to frame position: x and y scale, x and y offset
  float region[4];    // x0, y0, x1, y1 in the frame, to which boxes are clipped
  int effects;
  int stored_size[2];
  float to_bt709[9];  // for HDR, from linear RGB in the picture's primaries
};

// What a row's model keeps of its outputs. Models that differ only in this share a launch.
// videoinfer/models/tasks/base.py packs this struct and must change with it.
struct Selection {
  const unsigned char* wanted;  // for each class, whether it is among the labels
  float threshold;              // which a score must exceed
  float threshold_logit;        // a little below the logit of that
  float iou_limit;
  int agnostic;  // whether boxes of different classes suppress each other
};

// select.cu leaves a table for each row: a line of (count, whether more were left out), then a
// line of (x0, y0, x1, y1, score, class, anchor) for each object, in the frame's pixels.
#define LINE 7

// A box above the threshold, in input pixels, stored at the index of its anchor.
struct Candidate {
  float x0, y0, x1, y1, score;
  int class_id;
};

// Keys order candidates by score, which is positive, and then by anchor, so that results do not
// depend on which thread came first. No key is zero.
__device__ inline Key make_key(float score, int anchor) {
  return (Key)__float_as_uint(score) << 32 | ~(unsigned)anchor;
}
__device__ inline int anchor_of(Key key) { return (int)~(unsigned)key; }

__device__ inline float sigmoid(float logit) { return 1.0f / (1.0f + expf(-logit)); }

__device__ inline float clamp_to(float value, float low, float high) {
  return fminf(fmaxf(value, low), high);
}
