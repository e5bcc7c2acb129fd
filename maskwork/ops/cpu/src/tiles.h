// Matrix products, one register tile at a time.
#pragma once

#include "vectors.h"

constexpr int TILE_ROWS = 6;
constexpr int TILE_VECTORS = LANES == 16 ? 4 : 2;
constexpr int PANEL = TILE_VECTORS * LANES;
constexpr int STEPS_PER_LINE = 256 / PANEL;

// A matrix with any strides, so that a transpose costs nothing.
struct Strided {
  const float* data;
  Index row_stride, column_stride;

  Strided from(Index row, Index column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
};

// Rows that will be needed next. Asking for a cache line now and then hides their way from memory behind the sums.
struct Upcoming {
  const float* row = nullptr;
  Index rows = 0, length = 0, stride = 0, at = 0;

  static Upcoming of(Strided matrix, Index rows, Index columns) {
    if (matrix.column_stride == 1) return {matrix.data, rows, columns, matrix.row_stride};
    return {matrix.data, columns, rows, matrix.column_stride};
  }
  INLINE void fetch_line() {
    if (rows <= 0) return;
    __builtin_prefetch(row + at, 0, 2);
    at += 16;
    if (at < length) return;
    at = 0;
    row += stride;
    --rows;
  }
};

struct NothingUpcoming {
  INLINE void fetch_line() {}
};

// c [ROWS, VECTORS * LANES] = start + a [ROWS, depth] @ b. `start` may be c itself, one row (stride 0) or null.
template <int ROWS, int VECTORS, class Next>
INLINE void tile(Index depth, Strided a, const float* b, Index b_stride, float* c, Index c_stride, const float* start,
                 Index start_stride, Next* next) {
  Floats sums[ROWS][VECTORS] = {};
#pragma GCC unroll 2
  for (Index k = 0; k < depth; ++k, b += b_stride, a.data += a.column_stride) {
    if (k % STEPS_PER_LINE == 0) next->fetch_line();
    Floats right[VECTORS];
#pragma GCC unroll 4
    for (int v = 0; v < VECTORS; ++v) right[v] = load(b + v * LANES);
#pragma GCC unroll 6
    for (int r = 0; r < ROWS; ++r) {
      const Floats left = splat(a.data[r * a.row_stride]);
#pragma GCC unroll 4
      for (int v = 0; v < VECTORS; ++v) sums[r][v] += left * right[v];
    }
  }
#pragma GCC unroll 6
  for (int r = 0; r < ROWS; ++r)
#pragma GCC unroll 4
    for (int v = 0; v < VECTORS; ++v)
      store(c + r * c_stride + v * LANES, start ? sums[r][v] + load(start + r * start_stride + v * LANES) : sums[r][v]);
}

// The tile of the given size; `columns` is rounded up to whole vectors.
template <int ROWS = TILE_ROWS, int VECTORS = TILE_VECTORS, class... Arguments>
INLINE void sized_tile(Index rows, Index columns, Arguments... arguments) {
  if constexpr (ROWS > 1)
    if (rows < ROWS) return sized_tile<ROWS - 1, VECTORS>(rows, columns, arguments...);
  if constexpr (VECTORS > 1)
    if (columns <= (VECTORS - 1) * LANES) return sized_tile<ROWS, VECTORS - 1>(rows, columns, arguments...);
  tile<ROWS, VECTORS>(arguments...);
}

// The right-hand side of a product: column j of row k is at [j / PANEL * panel_stride + k * row_stride + j % PANEL].
// It is readable up to a whole vector past its last column.
struct Panels {
  const float* data;
  Index row_stride, panel_stride;

  static Panels packed(const float* data, Index depth) { return {data, PANEL, depth * PANEL}; }
  static Panels row_major(const float* data, Index row_stride) { return {data, row_stride, PANEL}; }
  Panels from(Index row, Index column) const {
    return {data + row * row_stride + column / PANEL * panel_stride, row_stride, panel_stride};
  }
};

// Where a product is written.
struct Output {
  float* data;
  Index stride;
  bool accumulate = false;
  const float* bias = nullptr;  // added to each row, unless accumulating

  Output from(Index row, Index column) const {
    return {data + row * stride + column, stride, accumulate, bias ? bias + column : nullptr};
  }
};

// c [rows, columns] = a [rows, depth] @ b, on the calling thread.
void multiply(Index rows, Index columns, Index depth, Strided a, Panels b, Output c);
void multiply(Index rows, Index columns, Index depth, Strided a, Panels b, Output c, Upcoming& next);

// Copies b [depth, columns] to `to`, which holds depth * round_up(columns, PANEL) floats.
Panels pack(Index depth, Index columns, Strided b, float* to);
