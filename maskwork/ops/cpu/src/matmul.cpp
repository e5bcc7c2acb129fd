// The fp32 matrix product, for where torch's own is slower.
#include "tiles.h"

namespace {

// A block of b stays in the second-level cache while the rows of a stream past it.
// Each block of rows fetches the next, and the last ones fetch the next block of b.
constexpr Index BLOCK_DEPTH = 256, BLOCK_COLUMNS = 256, BLOCK_ROWS = 16 * TILE_ROWS;

// Copies a block of a transposed matrix to `scratch`. Read in place, each step would touch another page.
Strided compact(Strided a, Index rows, Index depth, float* scratch) {
  if (a.row_stride != 1 || a.column_stride <= BLOCK_ROWS) return a;
  for (Index step = 0; step < depth; ++step) {
    const float* from = a.from(0, step).data;
    for (Index at = 0; at < rows; at += 16) __builtin_prefetch(from + 8 * a.column_stride + at);
    each_span(rows, [&](auto span) { span.write(scratch + step * BLOCK_ROWS, span.read(from)); });
  }
  return {scratch, 1, BLOCK_ROWS};
}

void multiply_blocks(Index rows, Index columns, Index depth, Strided a, Strided b, Output c) {
  static thread_local Buffer right(BLOCK_DEPTH * BLOCK_COLUMNS), left(BLOCK_DEPTH * BLOCK_ROWS);
  for (Index j = 0; j < columns; j += BLOCK_COLUMNS)
    for (Index k = 0; k == 0 || k < depth; k += BLOCK_DEPTH) {
      const Index width = std::min(BLOCK_COLUMNS, columns - j), deep = std::min(BLOCK_DEPTH, depth - k);
      const Panels panels = pack(deep, width, b.from(k, j), right);
      const Index next_k = k + deep < depth ? k + deep : 0, next_j = next_k ? j : j + width;
      Upcoming next_b = Upcoming::of(b.from(next_k, next_j), std::min(BLOCK_DEPTH, depth - next_k),
                                     std::min(BLOCK_COLUMNS, columns - next_j));
      for (Index i = 0; i < rows; i += BLOCK_ROWS) {
        const Index height = std::min(BLOCK_ROWS, rows - i), next_height = std::min(BLOCK_ROWS, rows - i - height);
        Output to = c.from(i, j);
        to.accumulate |= k > 0;
        // Short sums spend longest on their output.
        Upcoming next_rows = 2 * deep < width
                                 ? Upcoming::of({to.data + height * c.stride, c.stride, 1}, next_height, width)
                                 : Upcoming::of(a.from(i + height, k), next_height, deep);
        const bool fetch_b = next_j < columns && rows - i < 2 * BLOCK_ROWS;
        multiply(height, width, deep, compact(a.from(i, k), height, deep, left), panels, to,
                 fetch_b ? next_b : next_rows);
      }
    }
}

}  // namespace

// Mirrored by matmul.py. `out` is contiguous.
struct Matmul {
  Index rows, columns, depth;
  Strided left, right;
  const float* bias;
  float* out;
  Index accumulate;
};

// Threads split the output and never the sum, so the result is the same for any number of them.
EXPORT void matmul(const Matmul* call, Index threads) {
  const Index rows = call->rows, columns = call->columns, depth = call->depth;
  const Strided left = call->left, right = call->right;
  const Output c{call->out, columns, call->accumulate != 0, call->bias};
  if (rows * columns * depth < 1 << 18) threads = 1;
  const bool by_columns = columns >= threads * PANEL && rows < 2 * columns;
  const Index length = by_columns ? columns : rows, unit = by_columns ? PANEL : TILE_ROWS;
  const Index share = round_up((length + threads - 1) / threads, unit);
#pragma omp parallel for num_threads(threads) schedule(static, 1)
  for (Index from = 0; from < length; from += std::max<Index>(share, 1)) {
    const Index size = std::min(share, length - from);
    if (by_columns)
      multiply_blocks(rows, size, depth, left, right.from(0, from), c.from(0, from));
    else
      multiply_blocks(size, columns, depth, left.from(from, 0), right, c.from(from, 0));
  }
}
