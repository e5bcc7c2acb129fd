#include "tiles.h"

namespace {

template <int FIRST>
INLINE Floats interleave(Floats a, Floats b) {
#ifdef __clang__
  Floats out;
  for (int lane = 0; lane < LANES; ++lane) out[lane] = (lane % 2 ? b : a)[FIRST + lane / 2];
  return out;
#else
  Ints order;
#pragma GCC unroll 16
  for (int lane = 0; lane < LANES; ++lane) order[lane] = FIRST + lane / 2 + lane % 2 * LANES;
  return __builtin_shuffle(a, b, order);
#endif
}

INLINE void transpose_square(const float* from, Index from_stride, float* to) {
  Floats rows[LANES], next[LANES];
#pragma GCC unroll 16
  for (int r = 0; r < LANES; ++r) rows[r] = load(from + r * from_stride);
#pragma GCC unroll 4
  for (int width = 1; width < LANES; width *= 2) {
#pragma GCC unroll 8
    for (int r = 0; r < LANES / 2; ++r) {
      next[2 * r] = interleave<0>(rows[r], rows[r + LANES / 2]);
      next[2 * r + 1] = interleave<LANES / 2>(rows[r], rows[r + LANES / 2]);
    }
#pragma GCC unroll 16
    for (int r = 0; r < LANES; ++r) rows[r] = next[r];
  }
#pragma GCC unroll 16
  for (int r = 0; r < LANES; ++r) store(to + r * PANEL, rows[r]);
}

// A tile whose last vector overhangs the output goes through scratch memory.
__attribute__((noinline)) void ragged_tile(Index rows, Index columns, Index depth, Strided a, Panels b, float* c,
                                           Index c_stride, const float* start, Index start_stride) {
  alignas(64) float sums[TILE_ROWS * PANEL];
  multiply(rows, round_up(columns, LANES), depth, a, b, {sums, PANEL});
  for (Index r = 0; r < rows; ++r)
    for (Index j = 0; j < columns; ++j)
      c[r * c_stride + j] = sums[r * PANEL + j] + (start ? start[r * start_stride + j] : 0);
}

template <class Next>
INLINE Next multiply_tiles(Index rows, Index columns, Index depth, Strided a, Panels b, Output c, Next next) {
  for (Index i = 0; i < rows; i += TILE_ROWS)
    for (Index j = 0; j < columns; j += PANEL) {
      const Index height = std::min<Index>(TILE_ROWS, rows - i), width = std::min<Index>(PANEL, columns - j);
      float* to = c.data + i * c.stride + j;
      const float* start = c.accumulate ? to : c.bias ? c.bias + j : nullptr;
      const Index start_stride = c.accumulate ? c.stride : 0;
      // The output is often far larger than the caches; it arrives while the tile is summed.
      for (Index r = 0; r < height; ++r)
        for (Index at = 0; at < width; at += 16) __builtin_prefetch(to + r * c.stride + at, 1);
      if (width % LANES)
        ragged_tile(height, width, depth, a.from(i, 0), b.from(0, j), to, c.stride, start, start_stride);
      else
        sized_tile(height, width, depth, a.from(i, 0), b.from(0, j).data, b.row_stride, to, c.stride, start,
                   start_stride, &next);
    }
  return next;
}

}  // namespace

void multiply(Index rows, Index columns, Index depth, Strided a, Panels b, Output c) {
  multiply_tiles(rows, columns, depth, a, b, c, NothingUpcoming{});
}

void multiply(Index rows, Index columns, Index depth, Strided a, Panels b, Output c, Upcoming& next) {
  next = multiply_tiles(rows, columns, depth, a, b, c, next);
}

Panels pack(Index depth, Index columns, Strided b, float* to) {
  const auto at = [&](Index k, Index j) { return to + j / PANEL * depth * PANEL + k * PANEL + j % PANEL; };
  const Index whole = b.column_stride == 1 || b.row_stride == 1 ? columns / LANES * LANES : 0;
  if (b.column_stride == 1) {
    for (Index k = 0; k < depth; ++k)
      for (Index j = 0; j < whole; j += LANES) store(at(k, j), load(b.from(k, j).data));
  } else {
    for (Index j = 0; j < whole; j += LANES) {
      Index k = 0;
      for (; k + LANES <= depth; k += LANES) transpose_square(b.from(k, j).data, b.column_stride, at(k, j));
      for (; k < depth; ++k)
        for (int lane = 0; lane < LANES; ++lane) at(k, j)[lane] = *b.from(k, j + lane).data;
    }
  }
  for (Index j = whole; j < round_up(columns, LANES); ++j)
    for (Index k = 0; k < depth; ++k) *at(k, j) = j < columns ? *b.from(k, j).data : 0;
  return Panels::packed(to, depth);
}
