// The attention scores of one row, a head and a block of queries at a time. No L x L matrix is stored.
#pragma once

#include "randomness.h"
#include "tiles.h"

// Mirrored by attention.py. Activations are contiguous [batch, length, heads, size]; k and v have `kv_heads`.
struct Attention {
  Index batch, queries, keys, heads, kv_heads, size;
  double scale;
  Values q, k, v;
  const int32_t *query_document, *query_rank, *key_document, *key_rank;
  // Whether only queries of exactly its rank see a key, or null. It never comes with a position scheme.
  const int32_t* key_private;
  // The sliding window: each token's position, or null.
  const int32_t *query_in_window, *key_in_window;
  Index radius;
  Dropout drop;
  // Both position schemes: a key's offset is `key - query_position + zero`, below `offsets`.
  const int32_t* query_position;
  Index zero, offsets;
  // T5
  const float* table;
  // XLNet
  const float *content_bias, *position_bias, *segment_bias, *segment_keys;
  Values position_keys;
  const int32_t *table_of_row, *query_segment, *key_segment;
};

constexpr Index QUERY_BLOCK = 8 * TILE_ROWS;

struct Range {
  Index first, last;

  Index size() const { return last - first; }
};

// The keys that a block of queries needs: one range, or with private keys perhaps two. Each starts with a panel.
struct Spans {
  Range ranges[2];
  int count;

  const Range* begin() const { return ranges; }
  const Range* end() const { return ranges + count; }
};

// The keys and values of one key-value head of one row, and a query head's position terms, packed for products.
class Scores {
 public:
  Scores(const Attention& call, Index row, Index kv_head);

  // Calls `body()` for each query head that reads these keys, with `head` and its position terms set.
  template <class Body>
  void each_head(Body body) {
    const Index group = call.heads / call.kv_heads;
    for (head = kv_head * group; head < (kv_head + 1) * group; ++head) {
      load_position_terms();
      body();
    }
  }

  // Writes the scores of these queries to `block`, minus infinity where hidden, for the keys that it returns.
  Spans compute(Index first_query, Index count);

  Index query_index(Index query) const { return row * call.queries + query; }
  Values query_row(Values tensor, Index query) const {
    return tensor + (query_index(query) * call.heads + head) * size;
  }
  Values key_row(Values tensor, Index key) const {
    return tensor + ((row * call.keys + key) * call.kv_heads + kv_head) * size;
  }
  RowMask mask(Index query) const { return masks_.row(query_index(query), call.drop.offset + head); }
  // Key j of this query is column `j + shift` of the terms by offset.
  Index shift(Index query) const { return last_position_ - call.query_position[query_index(query)]; }
  // The columns of the terms by offset that these queries need for these keys, from a panel's start.
  Range band(Index first_query, Index count, Range keys) const;
  // The entry of the caller's table that a column stands for.
  Index offset_of(Index column) const {
    return std::clamp<Index>(column - last_position_ + call.zero, 0, call.offsets - 1);
  }

  const Attention& call;
  const Index row, kv_head, size, padded_size, padded_keys;
  Index head = 0;

 private:
  Index last_position_ = 0;
  Index measure_positions();

 public:
  const Index columns;
  // Strides are odd numbers of cache lines, so that the rows of a tile fall in different cache sets.
  const Index stride, band_stride;
  Buffer<> keys, values, position_keys;                         // [n, padded_size]
  Buffer<> content_queries, position_queries, segment_queries;  // [QUERY_BLOCK, padded_size], scaled
  Buffer<> block;                                               // [QUERY_BLOCK, stride]
  Buffer<int32_t> key_segment;

 private:
  void load_position_terms();
  Range visible(Index first_query, Index count) const;
  Spans narrowed(Index first_query, Index count, Range seen) const;
  void compute_range(Index first_query, Index count, Range seen);
  void load_queries(Index first_query, Index count);
  void finish_row(Index query, Index index, Range seen, const float* by_offset);
  void hide_outside_window(Index query, Index index, Range seen);
  void hide_private(Index query, Index index, Range seen);

  Masks masks_;
  Buffer<> key_panels_, position_panels_, by_offset_;
  Buffer<int32_t> key_document_, key_rank_, key_in_window_, key_private_;
};

inline float dot(const float* a, const float* b, Index size) {
  Floats sum{};
  each_span(size, [&](auto span) { sum += span.read(a) * span.read(b); });
  return sum_of(sum);
}
