// Copies an NV12 picture and paints a list of shapes on the copy, in order, in a single pass.
// A block has a tile, and picks out the shapes that touch it. A thread has 2x2 pixels and their
// chroma, which no other thread writes. videoinfer/overlay/raster.py is the CPU reference.
#include "common.cuh"

#define TILE_WIDTH 64
#define TILE_HEIGHT 16
#define THREADS (TILE_WIDTH * TILE_HEIGHT / 4)
#define SHAPES_A_ROUND 2048
#define SUBPIXELS 16
#define CELL_SAMPLES 4

enum Kind {
  STROKE,  // all within `radius` of the line between the corners
  PLATE,   // all within `radius` of the rectangle
  GLYPH,   // the rectangle's coverage, row by row, is at `detail` in the atlas
  // A mask. At `detail` in the runs, each column of the rectangle has a start and an end, counted
  // from there too. They enclose the rows at which it toggles. It is on before an odd position.
  RUNS,
  MOSAIC,  // the even rectangle in cells of one colour: `detail` is across | down << 8
  // The even rectangle, tinted by a grid of levels. At `detail` in the runs is a `struct Shading`.
  SHADING,
};

// videoinfer/overlay/shapes.py packs this struct and must change with it. The table is at the start
// of an allocation, so it has the alignment that lets the corners come in one load.
struct alignas(16) Shape {
  int x0, y0, x1, y1, radius;  // in subpixels
  int kind;
  int paint;  // Y | Cb << 8 | Cr << 16 | opacity << 24, where 64 is opaque
  int detail;
};

// Positions in the grid have 16 bits of fraction. The levels follow it, row by row.
struct Shading {
  int columns, rows;
  int start[2], step[2];  // of the rectangle's first block of 2x2 pixels, and from block to block
  int paints[256];
};

// Read by the byte, since a decoder's planes and pitches promise no alignment.
struct Picture {
  const unsigned char *luma, *chroma;
  int luma_pitch, chroma_pitch;

  __device__ int y(int column, int row) const { return luma[(long long)row * luma_pitch + column]; }
  __device__ int c(int column, int row, int which) const {
    return chroma[(long long)(row >> 1) * chroma_pitch + (column & ~1) + which];
  }
};

struct Block {
  int luma[4], cb, cr;
};

__device__ inline bool touches(const Shape& shape, int x, int y, int width, int height) {
  const int reach = shape.radius + (shape.kind <= PLATE ? SUBPIXELS / 2 : 0);
  const bool rightwards = shape.x0 < shape.x1, downwards = shape.y0 < shape.y1;
  return ((rightwards ? shape.x0 : shape.x1) - reach < (x + width) * SUBPIXELS) &
         ((rightwards ? shape.x1 : shape.x0) + reach > x * SUBPIXELS) &
         ((downwards ? shape.y0 : shape.y1) - reach < (y + height) * SUBPIXELS) &
         ((downwards ? shape.y1 : shape.y0) + reach > y * SUBPIXELS);
}

__device__ inline float round_coverage(const Shape& shape, int x, int y) {
  const float unit = 1.0f / SUBPIXELS;
  const float u = x + 0.5f - shape.x0 * unit, v = y + 0.5f - shape.y0 * unit;
  const float across = (shape.x1 - shape.x0) * unit, down = (shape.y1 - shape.y0) * unit;
  float dx = u - clamp_to(u, 0.0f, across), dy = v - clamp_to(v, 0.0f, down);
  if (shape.kind == STROKE) {
    const float inverse = 1.0f / fmaxf(across * across + down * down, 1e-6f);
    const float share = clamp_to((u * across + v * down) * inverse, 0.0f, 1.0f);
    dx = u - share * across, dy = v - share * down;
  }
  return clamp_to(shape.radius * unit + 0.5f - sqrtf(dx * dx + dy * dy), 0.0f, 1.0f);
}

// From 0 to 256.
__device__ inline int alpha_at(const Shape& shape, const int* runs, const unsigned char* glyphs,
                               int x, int y) {
  const int opacity = shape.paint >> 24;
  if (shape.kind <= PLATE) return (int)(round_coverage(shape, x, y) * (4 * opacity) + 0.5f);
  const int column = x - shape.x0 / SUBPIXELS, row = y - shape.y0 / SUBPIXELS;
  const int width = (shape.x1 - shape.x0) / SUBPIXELS, height = (shape.y1 - shape.y0) / SUBPIXELS;
  if (column < 0 || column >= width || row < 0 || row >= height) return 0;
  if (shape.kind == GLYPH) {
    const int level = glyphs[shape.detail + row * width + column];
    return (level + (level >> 7)) * opacity >> 6;
  }
  const int* data = runs + shape.detail;
  int low = data[2 * column], high = data[2 * column + 1];
  while (low < high) {
    const int middle = (low + high) / 2;
    if (data[middle] <= y) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return (low & 1) * 4 * opacity;
}

__device__ inline int blended(int under, int over, int alpha) {
  return (under * (256 - alpha) + (over & 255) * alpha + 128) >> 8;
}

__device__ inline Block cell_colour(const Shape& shape, const Picture& picture, int x, int y) {
  const int left = shape.x0 / SUBPIXELS, width = shape.x1 / SUBPIXELS - left;
  const int top = shape.y0 / SUBPIXELS, height = shape.y1 / SUBPIXELS - top;
  const int across = shape.detail & 255, down = shape.detail >> 8;
  const int column = (x - left) * across / width, row = (y - top) * down / height;
  const int count = CELL_SAMPLES * CELL_SAMPLES;
  int luma = count / 2, cb = count / 2, cr = count / 2;
  // Unrolled, its loads would take registers from every tile, with a mosaic or without.
#pragma unroll 1
  for (int j = 0; j < CELL_SAMPLES; ++j) {
    const int v = top + (2 * (row * CELL_SAMPLES + j) + 1) * height / (2 * CELL_SAMPLES * down);
#pragma unroll 1
    for (int i = 0; i < CELL_SAMPLES; ++i) {
      const int u = left + (2 * (column * CELL_SAMPLES + i) + 1) * width / (2 * CELL_SAMPLES * across);
      luma += picture.y(u, v), cb += picture.c(u, v, 0), cr += picture.c(u, v, 1);
    }
  }
  luma /= count;
  return {{luma, luma, luma, luma}, cb / count, cr / count};
}

__device__ inline int shade_at(const Shape& shape, const int* runs, int x, int y) {
  const Shading& grid = *(const Shading*)(runs + shape.detail);
  const int across = grid.start[0] + (x - shape.x0 / SUBPIXELS) / 2 * grid.step[0];
  const int down = grid.start[1] + (y - shape.y0 / SUBPIXELS) / 2 * grid.step[1];
  const int u = max(min(across, (grid.columns - 1) << 16), 0) >> 8, right = u & 255;
  const int v = max(min(down, (grid.rows - 1) << 16), 0) >> 8, below = v & 255;
  const int* upper = (const int*)(&grid + 1) + (v >> 8) * grid.columns + (u >> 8);
  const int* lower = upper + (below ? grid.columns : 0);
  const int top = upper[0] * (256 - right) + upper[right > 0] * right;
  const int bottom = lower[0] * (256 - right) + lower[right > 0] * right;
  return grid.paints[(top * (256 - below) + bottom * below) >> 16];
}

// `shapes` is followed by the runs. `canvas` has even sides and no padding, so pairs are aligned.
extern "C" __global__ void paint_shapes(const unsigned char* __restrict__ luma,
                                        const unsigned char* __restrict__ chroma,
                                        const Shape* __restrict__ shapes,
                                        const unsigned char* __restrict__ glyphs,
                                        unsigned short* __restrict__ canvas, int luma_pitch,
                                        int chroma_pitch, int shape_count, int width, int height) {
  // A bit for each shape keeps their order, whichever thread comes first.
  __shared__ unsigned touching[SHAPES_A_ROUND / 32];
  const int thread = threadIdx.x, left = blockIdx.x * TILE_WIDTH, top = blockIdx.y * TILE_HEIGHT;
  const int x = left + thread % (TILE_WIDTH / 2) * 2, y = top + thread / (TILE_WIDTH / 2) * 2;
  // Threads past the edge stay for the barriers.
  const bool inside = x < width && y < height;
  const Picture picture = {luma, chroma, luma_pitch, chroma_pitch};
  const int* runs = (const int*)(shapes + shape_count);

  Block block = {};
  if (inside) {
    block = {{picture.y(x, y), picture.y(x + 1, y), picture.y(x, y + 1), picture.y(x + 1, y + 1)},
             picture.c(x, y, 0),
             picture.c(x, y, 1)};
  }
  for (int first = 0; first < shape_count; first += SHAPES_A_ROUND) {
    const int count = shape_count - first < SHAPES_A_ROUND ? shape_count - first : SHAPES_A_ROUND;
    if (first) __syncthreads();
    if (thread < SHAPES_A_ROUND / 32) touching[thread] = 0;
    __syncthreads();
    for (int i = thread; i < count; i += THREADS) {
      const Shape shape = shapes[first + i];
      if (touches(shape, left, top, TILE_WIDTH, TILE_HEIGHT)) atomicOr(touching + i / 32, 1u << i % 32);
    }
    __syncthreads();
    for (int word = 0; inside && word * 32 < count; ++word) {
      for (unsigned bits = touching[word]; bits; bits &= bits - 1) {
        const Shape shape = shapes[first + word * 32 + __ffs(bits) - 1];
        if (!touches(shape, x, y, 2, 2)) continue;
        if (shape.kind == MOSAIC) {
          block = cell_colour(shape, picture, x, y);
          continue;
        }
        const int paint = shape.kind == SHADING ? shade_at(shape, runs, x, y) : shape.paint;
        int total = 0;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int alpha = shape.kind == SHADING ? 4 * (paint >> 24)
                                                  : alpha_at(shape, runs, glyphs, x + i % 2, y + i / 2);
          block.luma[i] = blended(block.luma[i], paint, alpha);
          total += alpha;
        }
        block.cb = blended(block.cb, paint >> 8, total >> 2);
        block.cr = blended(block.cr, paint >> 16, total >> 2);
      }
    }
  }
  if (!inside) return;
  canvas[(y * width + x) / 2] = block.luma[0] | block.luma[1] << 8;
  canvas[((y + 1) * width + x) / 2] = block.luma[2] | block.luma[3] << 8;
  canvas[((height + y / 2) * width + x) / 2] = block.cb | block.cr << 8;
}
