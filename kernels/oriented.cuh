// Lists oriented boxes in a table like that of select.cu. Its lines are (centre x, centre y, width,
// height, score, class, radians), in input pixels.
#include "common.cuh"

// Each thread takes one of `count` keys, of which those that are zero are left out. Gives the line
// that it is to fill, if any. Counting the larger keys needs no sort, and no barrier.
__device__ inline float* ranked_line(const Key* keys, int count, int slot, int max_objects,
                                     float* table) {
  const Key own = slot < count ? keys[slot] : 0;
  if (!own && slot) return nullptr;
  int total = 0, rank = 0;
  for (int i = 0; i < count; ++i) total += keys[i] != 0, rank += keys[i] > own;
  if (!slot) table[0] = min(total, max_objects), table[1] = total > max_objects;
  return own && rank < max_objects ? table + LINE * (1 + rank) : nullptr;
}
