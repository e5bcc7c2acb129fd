// Recomputes each block of scores. One thread owns a key-value head of a row, so no sum depends on timing.
#include "scores.h"

// Mirrored by attention.py. The gradients of the terms are per row of the batch, and start at zero.
struct AttentionGradients {
  Values out, grad_out;
  const float* lse;
  Values q, k, v;
  float* table;          // [batch, heads, offsets]
  float* position_keys;  // [batch, offsets, heads, size]
  float* vectors;        // [batch, 5, heads, size], in the order of `Vector`
};

namespace {

enum Vector { CONTENT_BIAS, POSITION_BIAS, SEGMENT_BIAS, SAME_SEGMENT, OTHER_SEGMENT };

// The backward pass of one key-value head of one row, and of the query heads that read it.
class Backward {
 public:
  Backward(const Attention& call, const AttentionGradients& out, Index row, Index kv_head)
      : call(call), out(out), s(call, row, kv_head), width(s.padded_size),
        value_panels(round_up(s.padded_keys, PANEL) * s.size), grad_out(QUERY_BLOCK * width),
        ds(QUERY_BLOCK * s.stride), by_offset(call.position_keys ? QUERY_BLOCK * s.band_stride : s.columns),
        dq_content(QUERY_BLOCK * width), dq_position(QUERY_BLOCK * width), dk(s.padded_keys * width),
        dv(s.padded_keys * width), d_position_keys(call.position_keys ? s.columns * width : 0) {
    pack(s.size, s.padded_keys, {s.values, 1, width}, value_panels);
  }

  void run() {
    s.each_head([&] {
      for (Index first = 0; first < call.queries; first += QUERY_BLOCK)
        block(first, std::min(QUERY_BLOCK, call.queries - first));
      hand_over_position_terms();
    });
    for (Index key = 0; key < call.keys; ++key)
      each_span(s.size, [&](auto span) {
        span.write(s.key_row(out.k, key), span.read(dk + key * width));
        span.write(s.key_row(out.v, key), span.read(dv + key * width));
      });
  }

 private:
  // Adds the current head's sums by offset to the caller's gradients, and clears them for the next head.
  void hand_over_position_terms() {
    for (Index column = 0; column < s.columns; ++column) {
      if (call.table)
        out.table[(s.row * call.heads + s.head) * call.offsets + s.offset_of(column)] += by_offset[column];
      if (!call.position_keys) continue;
      float* to = out.position_keys + ((s.row * call.offsets + s.offset_of(column)) * call.heads + s.head) * s.size;
      each_span(s.size, [&](auto span) { span.add(to, span.read(d_position_keys + column * width)); });
    }
    if (call.table) std::fill_n(&by_offset[0], s.columns, 0.0f);
    if (call.position_keys) std::fill_n(&d_position_keys[0], s.columns * width, 0.0f);
  }

  void block(Index first, Index count) {
    const Spans spans = s.compute(first, count);
    float delta[QUERY_BLOCK];
    for (Index i = 0; i < count; ++i) delta[i] = load_grad_out(first + i, grad_out + i * width);
    for (const Range& seen : spans) range_of_keys(first, count, seen, delta, &seen != spans.begin());
    for (Index i = 0; i < count; ++i) write_query(first + i, i);
  }

  // If it `follows` another range, it adds to the queries' gradients from that one.
  void range_of_keys(Index first, Index count, Range seen, const float* delta, bool follows) {
    const Range band = call.position_keys ? s.band(first, count, seen) : Range{};
    for (Index i = 0; i < count; i += TILE_ROWS) {
      const Index rows = std::min<Index>(TILE_ROWS, count - i);
      float* ds_row = ds + i * s.stride + seen.first;
      multiply(rows, seen.size(), s.size, {grad_out + i * width, width, 1},
               Panels::packed(value_panels, s.size).from(0, seen.first), {ds_row, s.stride});
      for (Index r = i; r < i + rows; ++r) softmax_backward(first + r, r, seen, band, delta[r]);
      multiply(rows, width, seen.size(), {ds_row, s.stride, 1}, rows_of(s.keys + seen.first * width),
               {dq_content + i * width, width, follows});
      if (call.position_keys) {
        const Range used = s.band(first + i, rows, seen);
        multiply(rows, width, used.size(), {by_offset + i * s.band_stride + used.first, s.band_stride, 1},
                 rows_of(s.position_keys + used.first * width), {dq_position + i * width, width});
      }
    }
    add_transposed_product(s.block, s.stride, seen, count, grad_out, dv);
    add_transposed_product(ds, s.stride, seen, count, s.content_queries, dk);
    if (call.position_keys)
      add_transposed_product(by_offset, s.band_stride, band, count, s.position_queries, d_position_keys);
  }

  // Copies a query's output gradient. Returns delta, the probabilities' mean gradient, which the softmax subtracts.
  float load_grad_out(Index query, float* to) const {
    Floats sum{};
    each_span(s.size, [&](auto span) {
      const Floats gradient = span.read(s.query_row(out.grad_out, query));
      span.write(to, gradient);
      sum += gradient * span.read(s.query_row(out.out, query));
    });
    return sum_of(sum);
  }

  // Leaves the dropped probabilities in place of the scores, and the scores' gradient in place of theirs.
  void softmax_backward(Index query, Index index, Range seen, Range band, float delta) {
    const float lse = out.lse[(s.row * call.heads + s.head) * call.queries + query];
    const RowMask mask = s.mask(query);
    const int32_t segment = call.segment_keys ? call.query_segment[s.query_index(query)] : 0;
    const int32_t* segments = call.segment_keys ? &s.key_segment[0] : nullptr;
    float *scores = s.block + index * s.stride, *ds_row = ds + index * s.stride;
    float *shifted = nullptr, *table = call.table ? by_offset + s.shift(query) : nullptr;
    if (call.position_keys) {
      float* row = by_offset + index * s.band_stride;
      shifted = row + s.shift(query);
      std::fill(row + band.first, shifted + seen.first, 0.0f);
      std::fill(shifted + seen.last, row + band.last, 0.0f);
    }
    Floats same{};
    for (Index j = seen.first; j < seen.last; j += LANES) {
      const Floats p = exponential(load(scores + j) - lse), kept = mask.at(j);
      const Floats gradient = p * (load(ds_row + j) * kept - delta);
      store(scores + j, p * kept);
      store(ds_row + j, gradient);
      if (shifted) store(shifted + j, gradient);
      if (table) add_to(table + j, gradient);
      if (segments) same += load<Ints>(segments + j) == segment ? gradient : Floats{};
    }
    same_segment[index] = sum_of(same);
  }

  // total[range] += block[:, range].T @ right
  void add_transposed_product(const float* block, Index stride, Range range, Index count, const float* right,
                              float* total) const {
    multiply(range.size(), width, count, {block + range.first, 1, stride}, rows_of(right),
             {total + range.first * width, width, true});
  }

  void write_query(Index query, Index index) const {
    const float scale = call.scale;
    each_span(s.size, [&](auto span) {
      Floats total = span.read(dq_content + index * width) * scale;
      if (call.position_keys) {
        const Floats by_position = span.read(dq_position + index * width) * scale;
        span.add(vector(CONTENT_BIAS), total);
        span.add(vector(POSITION_BIAS), by_position);
        total += by_position;
      }
      if (call.segment_keys) {
        // A softmax's gradients sum to zero, so the other segments get minus this one's.
        const Floats contrast = span.read(call.segment_keys + s.head * s.size) -
                                span.read(call.segment_keys + (call.heads + s.head) * s.size);
        const Floats by_segment = contrast * (same_segment[index] * scale);
        const Floats to_keys = span.read(s.segment_queries + index * width) * same_segment[index];
        span.add(vector(SEGMENT_BIAS), by_segment);
        span.add(vector(SAME_SEGMENT), to_keys);
        span.add(vector(OTHER_SEGMENT), -to_keys);
        total += by_segment;
      }
      span.write(s.query_row(out.q, query), total);
    });
  }

  Panels rows_of(const float* matrix) const { return Panels::row_major(matrix, width); }
  float* vector(Vector which) const { return out.vectors + ((s.row * 5 + which) * call.heads + s.head) * s.size; }

  const Attention& call;
  const AttentionGradients& out;
  Scores s;
  const Index width;
  Buffer<> value_panels, grad_out, ds, by_offset, dq_content, dq_position;
  Buffer<> dk, dv, d_position_keys;
  float same_segment[QUERY_BLOCK];
};

}  // namespace

EXPORT void attention_backward(const Attention* call, const AttentionGradients* out, Index threads) {
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (Index pair = 0; pair < call->batch * call->kv_heads; ++pair)
    Backward(*call, *out, pair / call->kv_heads, pair % call->kv_heads).run();
}
