// Model outputs to candidate boxes. One thread for each anchor; blockIdx.y is the row.
// There is room for every anchor, so no candidate is ever lost.
#include "common.cuh"

// The leading parameters of every kernel here, as CandidateBuffers.launch passes them.
#define CANDIDATE_PARAMETERS                                                                 \
  Roi *rows, Key *keys, Candidate *candidates, const Selection *selections, int class_count, \
      int anchor_count
#define SELECTION selections[blockIdx.y]
#define CANDIDATE_SINK \
  Sink { rows, keys, candidates, SELECTION.wanted, class_count, anchor_count, SELECTION.threshold }

// The numbers of one anchor, wherever they lie.
struct Fields {
  const Value* first;
  int stride;

  __device__ float operator[](int field) const { return to_float(first[field * stride]); }

  // The first largest of `count` fields.
  __device__ int best(int start, int count, float& largest) const {
    int index = 0;
    largest = (*this)[start];
    for (int i = 1; i < count; ++i) {
      const float value = (*this)[start + i];
      if (value > largest) largest = value, index = i;
    }
    return index;
  }
};

struct Sink {
  Roi* rows;
  Key* keys;
  Candidate* candidates;
  const unsigned char* wanted;
  int class_count, anchor_count;
  float confidence;

  __device__ void add(int anchor, Candidate box) const {
    if (!(box.score > confidence) || box.class_id < 0 || box.class_id >= class_count) return;
    if (!wanted[box.class_id] || !isfinite(box.x0 + box.y0 + box.x1 + box.y1 + box.score)) return;
    const long long first = (long long)blockIdx.y * anchor_count;
    candidates[first + anchor] = box;
    keys[first + atomicAdd(&rows[blockIdx.y].candidate_count, 1)] = make_key(box.score, anchor);
  }

  __device__ void add_centred(int anchor, float x, float y, float width, float height, float score,
                              int class_id) const {
    add(anchor, {x - width / 2, y - height / 2, x + width / 2, y + height / 2, score, class_id});
  }

  // From the first four fields, which are a centre and a size or else corners.
  __device__ void add_scaled(int anchor, const Fields& f, float scale_x, float scale_y,
                             bool centred, float score, int class_id) const {
    const float a = f[0] * scale_x, b = f[1] * scale_y, c = f[2] * scale_x, d = f[3] * scale_y;
    if (centred) {
      add_centred(anchor, a, b, c, d, score, class_id);
    } else {
      add(anchor, {a, b, c, d, score, class_id});
    }
  }
};

__device__ inline int this_anchor() { return blockIdx.x * blockDim.x + threadIdx.x; }

__device__ inline Fields fields_of(const Value* output, int anchor, int anchor_count,
                                   int field_count, bool fields_first) {
  const Value* row = output + (long long)blockIdx.y * anchor_count * field_count;
  if (fields_first) return {row + anchor, anchor_count};
  return {row + (long long)anchor * field_count, 1};
}

// Centre and size or corners, perhaps objectness, then class probabilities: YOLOv5/7 decoded, YOLOv8/11.
// Any further fields belong to masks or keypoints.
extern "C" __global__ void decode_centred(CANDIDATE_PARAMETERS, const Value* output,
                                          int field_count, int fields_first, int has_objectness,
                                          int has_corners, float scale_x, float scale_y) {
  const int anchor = this_anchor();
  if (anchor >= anchor_count) return;
  const int box_fields = 4 + has_objectness;
  const Fields f = fields_of(output, anchor, anchor_count, field_count, fields_first);
  const float objectness = has_objectness ? f[4] : 1.0f;
  if (!(objectness > SELECTION.threshold)) return;
  float probability;
  const int class_id = f.best(box_fields, class_count, probability);
  if (!(objectness * probability > SELECTION.threshold)) return;
  CANDIDATE_SINK.add_scaled(anchor, f, scale_x, scale_y, !has_corners, objectness * probability,
                            class_id);
}

// As above with objectness, but relative to grid cells. `cells` is x, y and stride per anchor.
extern "C" __global__ void decode_yolox(CANDIDATE_PARAMETERS, const Value* output,
                                        const float* cells) {
  const int anchor = this_anchor();
  if (anchor >= anchor_count) return;
  const Fields f = fields_of(output, anchor, anchor_count, 5 + class_count, false);
  if (!(f[4] > SELECTION.threshold)) return;
  float probability;
  const int class_id = f.best(5, class_count, probability);
  const float* cell = cells + 3 * anchor;
  CANDIDATE_SINK.add_centred(anchor, (f[0] + cell[0]) * cell[2], (f[1] + cell[1]) * cell[2],
                             expf(f[2]) * cell[2], expf(f[3]) * cell[2], f[4] * probability,
                             class_id);
}

// One level of raw YOLOv5/7 logits: [priors, fields, height, width], or with the fields last.
// A score is a product of two sigmoids, so each logit must exceed the threshold's logit, and only
// the anchors that pass both comparisons pay for a sigmoid.
extern "C" __global__ void decode_yolov5_raw(CANDIDATE_PARAMETERS, const Value* output,
                                             const float* priors, int prior_count, int width,
                                             int height, float stride, int first_anchor,
                                             int fields_first) {
  const int index = this_anchor(), cell_count = width * height;
  if (index >= prior_count * cell_count) return;
  const int prior = index / cell_count, cell = index % cell_count, field_count = 5 + class_count;
  const Value* block = output + ((long long)blockIdx.y * prior_count + prior) * cell_count * field_count;
  const Fields f = fields_first ? Fields{block + cell, cell_count}
                                : Fields{block + cell * field_count, 1};
  if (!(f[4] > SELECTION.threshold_logit)) return;
  float logit;
  const int class_id = f.best(5, class_count, logit);
  if (!(logit > SELECTION.threshold_logit)) return;
  const float across = 2 * sigmoid(f[2]), down = 2 * sigmoid(f[3]);
  CANDIDATE_SINK.add_centred(
      first_anchor + index, (2 * sigmoid(f[0]) - 0.5f + cell % width) * stride,
      (2 * sigmoid(f[1]) - 0.5f + cell / width) * stride, across * across * priors[2 * prior],
      down * down * priors[2 * prior + 1], sigmoid(f[4]) * sigmoid(logit), class_id);
}

// Finished rows of box, score and class: NMS-free YOLO (corners) and RT-DETR (centre and size).
extern "C" __global__ void decode_listed(CANDIDATE_PARAMETERS, const Value* output, int field_count,
                                         int centred, float scale_x, float scale_y) {
  const int anchor = this_anchor();
  if (anchor >= anchor_count) return;
  const Fields f = fields_of(output, anchor, anchor_count, field_count, false);
  CANDIDATE_SINK.add_scaled(anchor, f, scale_x, scale_y, centred, f[4], (int)rintf(f[5]));
}

enum LabelType { INT64_LABELS, INT32_LABELS, FLOAT32_LABELS, VALUE_LABELS };

// The same with corners, in three tensors: torchvision, and RT-DETR's official export.
extern "C" __global__ void decode_labels_boxes_scores(CANDIDATE_PARAMETERS, const Value* boxes,
                                                      const Value* scores, const void* labels,
                                                      int label_type, float scale_x,
                                                      float scale_y) {
  const int anchor = this_anchor();
  if (anchor >= anchor_count) return;
  const long long at = (long long)blockIdx.y * anchor_count + anchor;
  const float score = to_float(scores[at]);
  if (!(score > SELECTION.threshold)) return;
  const int class_id = label_type == INT64_LABELS     ? (int)((const long long*)labels)[at]
                       : label_type == INT32_LABELS   ? ((const int*)labels)[at]
                       : label_type == FLOAT32_LABELS ? (int)((const float*)labels)[at]
                                                      : (int)to_float(((const Value*)labels)[at]);
  const Fields box = fields_of(boxes, anchor, anchor_count, 4, false);
  CANDIDATE_SINK.add_scaled(anchor, box, scale_x, scale_y, false, score, class_id);
}

// DETR: a softmax over the classes and a last "no object" logit, and boxes in fractions.
// The best class can score at most the sigmoid of its lead over "no object", so only queries whose
// lead exceeds the threshold's logit pay for the softmax.
extern "C" __global__ void decode_detr(CANDIDATE_PARAMETERS, const Value* logits,
                                       const Value* boxes, float scale_x, float scale_y) {
  const int anchor = this_anchor();
  if (anchor >= anchor_count) return;
  const Fields f = fields_of(logits, anchor, anchor_count, class_count + 1, false);
  float logit;
  const int class_id = f.best(0, class_count, logit);
  if (!(logit - f[class_count] > SELECTION.threshold_logit)) return;
  float total = 0.0f;
  for (int i = 0; i <= class_count; ++i) total += expf(f[i] - logit);
  const Fields box = fields_of(boxes, anchor, anchor_count, 4, false);
  CANDIDATE_SINK.add_scaled(anchor, box, scale_x, scale_y, true, 1.0f / total, class_id);
}

// RT-DETR, D-FINE and RF-DETR: a sigmoid of each logit. An anchor is a query and a class.
extern "C" __global__ void decode_sigmoid_detr(CANDIDATE_PARAMETERS, const Value* logits,
                                               const Value* boxes, int logit_count, float scale_x,
                                               float scale_y) {
  const int anchor = this_anchor();
  if (anchor >= anchor_count) return;
  const float logit = to_float(logits[(long long)blockIdx.y * anchor_count + anchor]);
  if (!(logit > SELECTION.threshold_logit)) return;
  const Fields box = fields_of(boxes, anchor / logit_count, anchor_count / logit_count, 4, false);
  CANDIDATE_SINK.add_scaled(anchor, box, scale_x, scale_y, true, sigmoid(logit),
                            anchor % logit_count);
}
