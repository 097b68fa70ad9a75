// DBNet's map of probabilities to the smallest box around each blob. blockIdx.y is the row.
// Blobs are found by following their outlines, which needs no labels and no passes over the map.
#include "oriented.cuh"

#define THREADS 128
// The largest side of an input.
#define MAX_LINES 8192
// A convex polygon on a grid of that side has fewer than 1,500 corners.
#define MAX_HULL 2048

// Directions count clockwise from the right. Two bits hold each one's step, plus 1.
__device__ inline int step_x(int direction) { return (0x901A >> 2 * direction & 3) - 1; }
__device__ inline int step_y(int direction) { return (0x01A9 >> 2 * direction & 3) - 1; }

// Whether a pixel is in a blob: the map above the threshold, dilated by a pixel right and down.
__device__ inline bool is_on(const Value* map, int width, const int* content, float threshold,
                             int x, int y) {
  if (x < content[0] || y < content[1] || x >= content[2] || y >= content[3]) return false;
  const Value* at = map + y * width + x;
  const int left = x > content[0] ? 1 : 0, up = y > content[1] ? width : 0;
  return to_float(at[0]) > threshold || to_float(at[-left]) > threshold ||
         to_float(at[-up]) > threshold || to_float(at[-up - left]) > threshold;
}

// For each pixel of a blob, a bit for each direction in which the blob goes on.
extern "C" __global__ void mark_neighbours(const Roi* rows, const Value* maps, int width, int height,
                                           float threshold, unsigned char* neighbours) {
  const int pixel = blockIdx.x * blockDim.x + threadIdx.x, x = pixel % width, y = pixel / width;
  if (y >= height) return;
  const long long first = (long long)blockIdx.y * width * height;
  const int* content = rows[blockIdx.y].content;
  unsigned bits = 0;
  if (is_on(maps + first, width, content, threshold, x, y)) {
    for (int d = 0; d < 8; ++d) {
      bits |= is_on(maps + first, width, content, threshold, x + step_x(d), y + step_y(d)) << d;
    }
  }
  neighbours[first + pixel] = bits;
}

// A walk clockwise around a blob, from a pixel that has no neighbour above it or to its left.
struct Outline {
  const unsigned char* neighbours;
  int width, start, pixel, x, y, direction, first_direction;

  __device__ Outline(const unsigned char* neighbours, int width, int start)
      : neighbours(neighbours), width(width), start(start), pixel(start), x(start % width),
        y(start / width), direction(__ffs(neighbours[start]) - 1), first_direction(direction) {}

  // Takes one step. False once it is round.
  __device__ bool advance() {
    x += step_x(direction), y += step_y(direction), pixel = y * width + x;
    // The next neighbour clockwise from the pixel that it came from.
    const int from = (direction + 5) & 7;
    direction = (from + __ffs(neighbours[pixel] * 0x101u >> from) - 1) & 7;
    return pixel != start || direction != first_direction;
  }
};

// Lists the first pixel of each blob that is large enough. One thread for each pixel.
extern "C" __global__ void find_blobs(Roi* rows, const unsigned char* neighbours, int width,
                                      int height, int min_side, int capacity, Key* keys) {
  const int start = blockIdx.x * blockDim.x + threadIdx.x;
  if (start >= width * height) return;
  neighbours += (long long)blockIdx.y * width * height;
  if (!neighbours[start] || neighbours[start] & 0xF0) return;
  Outline outline(neighbours, width, start);
  int left = outline.x, right = left, bottom = outline.y;
  while (outline.advance()) {
    // Then the blob begins elsewhere, or this is the outline of a hole in it.
    if (outline.pixel < start) return;
    left = min(left, outline.x), right = max(right, outline.x), bottom = max(bottom, outline.y);
  }
  if (right - left < min_side || bottom - start / width < min_side) return;
  const int slot = atomicAdd(&rows[blockIdx.y].candidate_count, 1);
  if (slot < capacity) keys[(long long)blockIdx.y * capacity + slot] = start;
}

struct Point {
  short x, y;
};

// Andrew's monotone chain: drops the corners past the first `kept` that the point makes concave.
__device__ inline void extend_hull(Point* hull, int& count, int kept, int x, int y) {
  for (; count > kept; --count) {
    const Point a = hull[count - 2], b = hull[count - 1];
    if ((b.x - a.x) * (y - a.y) > (b.y - a.y) * (x - a.x)) break;
  }
  hull[count++] = {(short)x, (short)y};
}

// The convex hull of a blob, with its first corner again at the end. Gives the number of edges.
__device__ inline int trace_hull(Outline outline, short* lefts, short* rights, Point* hull) {
  const int top = outline.y;
  int lines = 0, count = 0;
  do {
    const int line = outline.y - top;
    if (line == lines) lefts[line] = rights[line] = outline.x, ++lines;
    if (outline.x < lefts[line]) lefts[line] = outline.x;
    if (outline.x > rights[line]) rights[line] = outline.x;
  } while (outline.advance());
  extend_hull(hull, count, 1, lefts[0], top);
  for (int line = 0; line < lines; ++line) extend_hull(hull, count, 1, rights[line], top + line);
  for (int line = lines, kept = count; line--;) extend_hull(hull, count, kept, lefts[line], top + line);
  return count - 1;
}

struct Rectangle {
  float x, y, width, height, cos, sin;
};

// The smallest around the hull that lies along one of its edges.
__device__ inline Rectangle along_edge(const Point* hull, int edges, int edge) {
  const Point origin = hull[edge];
  const int dx = hull[edge + 1].x - origin.x, dy = hull[edge + 1].y - origin.y;
  int low = 0, high = 0, depth = 0;
  for (int i = 0; i < edges; ++i) {
    const int x = hull[i].x - origin.x, y = hull[i].y - origin.y, along = x * dx + y * dy;
    low = min(low, along), high = max(high, along), depth = max(depth, y * dx - x * dy);
  }
  const float length = sqrtf((float)(dx * dx + dy * dy)), c = dx / length, s = dy / length;
  const float middle = (low + high) / (2.0f * length), height = depth / length;
  return {origin.x + middle * c - height / 2.0f * s, origin.y + middle * s + height / 2.0f * c,
          (high - low) / length, height, c, s};
}

// Gives each blob its line of the table, and turns its first pixel into its key, or into zero if
// it is left out. A block of THREADS takes every `block_count`th blob of a row.
extern "C" __global__ void fit_blobs(const Roi* rows, const Selection* selections, const Value* maps,
                                     const unsigned char* neighbours, int width, int height,
                                     float min_side, float margin, int capacity, int block_count,
                                     Key* keys, float* lines) {
  __shared__ short lefts[MAX_LINES], rights[MAX_LINES];
  __shared__ Point hull[MAX_HULL];
  __shared__ float sums[THREADS], areas[THREADS];
  __shared__ Key smallest;
  __shared__ int edges;
  const Roi& row = rows[blockIdx.y];
  const long long first = (long long)blockIdx.y * width * height;
  for (int blob = blockIdx.x; blob < min(row.candidate_count, capacity); blob += block_count) {
    const long long slot = (long long)blockIdx.y * capacity + blob;
    if (threadIdx.x == 0) {
      edges = trace_hull(Outline(neighbours + first, width, (int)keys[slot]), lefts, rights, hull);
      smallest = 0;
    }
    __syncthreads();
    for (int edge = threadIdx.x; edge < edges; edge += THREADS) {
      const Rectangle own = along_edge(hull, edges, edge);
      atomicMax(&smallest, make_key(1.0f / (1.0f + own.width * own.height), edge));
    }
    __syncthreads();
    const Rectangle box = along_edge(hull, edges, anchor_of(smallest));

    // Its score is the map's mean within it.
    const float along = box.width / 2.0f + margin, across = box.height / 2.0f + margin;
    const float reach_x = along * fabsf(box.cos) + across * fabsf(box.sin);
    const float reach_y = along * fabsf(box.sin) + across * fabsf(box.cos);
    const int left = max((int)(box.x - reach_x), row.content[0]);
    const int top = max((int)(box.y - reach_y), row.content[1]);
    const int columns = min((int)(box.x + reach_x) + 1, row.content[2]) - left;
    const int count = columns * (min((int)(box.y + reach_y) + 1, row.content[3]) - top);
    float sum = 0.0f, area = 0.0f;
    for (int i = threadIdx.x; i < count; i += THREADS) {
      const int x = left + i % columns, y = top + i / columns;
      const float dx = x - box.x, dy = y - box.y;
      if (fabsf(dx * box.cos + dy * box.sin) <= along && fabsf(dy * box.cos - dx * box.sin) <= across) {
        sum += to_float(maps[first + y * width + x]), area += 1.0f;
      }
    }
    sums[threadIdx.x] = sum, areas[threadIdx.x] = area;
    __syncthreads();
    if (threadIdx.x == 0) {
      for (int i = 1; i < THREADS; ++i) sum += sums[i], area += areas[i];
      const float score = sum / area;
      const bool is_kept =
          score > selections[blockIdx.y].threshold && fminf(box.width, box.height) >= min_side;
      keys[slot] = is_kept ? make_key(score, (int)keys[slot]) : 0;
      float* line = lines + slot * LINE;
      line[0] = box.x, line[1] = box.y, line[2] = box.width, line[3] = box.height;
      line[4] = score, line[5] = 0.0f, line[6] = atan2f(box.sin, box.cos);
    }
  }
}

// One thread for each blob.
extern "C" __global__ void list_blobs(const Roi* rows, const Key* keys, const float* lines,
                                      int capacity, int max_objects, float* tables) {
  const int blob = blockIdx.x * blockDim.x + threadIdx.x, count = rows[blockIdx.y].candidate_count;
  const long long first = (long long)blockIdx.y * capacity;
  float* table = tables + (long long)blockIdx.y * (1 + max_objects) * LINE;
  float* line = ranked_line(keys + first, min(count, capacity), blob, max_objects, table);
  if (!blob && count > capacity) table[1] = 1.0f;
  for (int i = 0; line && i < LINE; ++i) line[i] = lines[(first + blob) * LINE + i];
}
