#include "scores.h"

namespace {

Index odd_lines(Index floats) { return round_up(floats, 32) + 16; }

void copy_row(Values from, float* to, Index size) {
  each_span(size, [&](auto span) { span.write(to, span.read(from)); });
}

bool any(Ints flags) {
  const Ints none{};
  return std::memcmp(&flags, &none, sizeof flags);
}

}  // namespace

Index Scores::measure_positions() {
  if (!call.query_position || !call.queries) return 0;
  const auto [low, high] =
      std::minmax_element(call.query_position + query_index(0), call.query_position + query_index(call.queries));
  last_position_ = *high;
  return round_up(padded_keys + *high - *low, PANEL);
}

Scores::Scores(const Attention& call, Index row, Index kv_head)
    : call(call), row(row), kv_head(kv_head), size(call.size), padded_size(round_up(size, LANES)),
      padded_keys(round_up(call.keys, LANES)), columns(measure_positions()), stride(odd_lines(padded_keys)),
      band_stride(odd_lines(columns)), keys(padded_keys * padded_size), values(padded_keys * padded_size),
      position_keys(call.position_keys ? columns * padded_size : 0),
      content_queries(std::min(QUERY_BLOCK, call.queries) * padded_size),
      position_queries(call.position_keys ? QUERY_BLOCK * padded_size : 0),
      segment_queries(call.segment_keys ? QUERY_BLOCK * padded_size : 0),
      block(std::min(QUERY_BLOCK, call.queries) * stride), key_segment(call.segment_keys ? padded_keys : 0),
      masks_(call.drop, 0, call.keys), key_panels_(round_up(padded_keys, PANEL) * size),
      position_panels_(call.position_keys ? columns * size : 0),
      by_offset_(call.position_keys ? TILE_ROWS * band_stride : columns), key_document_(padded_keys),
      key_rank_(padded_keys), key_in_window_(call.key_in_window ? padded_keys : 0),
      key_private_(call.key_private ? padded_keys : 0) {
  for (Index key = 0; key < call.keys; ++key) {
    copy_row(key_row(call.k, key), keys + key * padded_size, size);
    copy_row(key_row(call.v, key), values + key * padded_size, size);
  }
  pack(size, padded_keys, {keys, 1, padded_size}, key_panels_);
  std::fill_n(&key_document_[0], padded_keys, -1);
  std::copy_n(call.key_document + row * call.keys, call.keys, &key_document_[0]);
  std::copy_n(call.key_rank + row * call.keys, call.keys, &key_rank_[0]);
  if (call.segment_keys) std::copy_n(call.key_segment + row * call.keys, call.keys, &key_segment[0]);
  if (call.key_in_window) std::copy_n(call.key_in_window + row * call.keys, call.keys, &key_in_window_[0]);
  if (call.key_private) std::copy_n(call.key_private + row * call.keys, call.keys, &key_private_[0]);
}

void Scores::load_position_terms() {
  if (call.table)
    for (Index column = 0; column < columns; ++column)
      by_offset_[column] = call.table[head * call.offsets + offset_of(column)];
  if (call.position_keys) {
    for (Index column = 0; column < columns; ++column) {
      const Index entry = call.table_of_row[row] * call.offsets + offset_of(column);
      copy_row(call.position_keys + (entry * call.heads + head) * size, position_keys + column * padded_size, size);
    }
    pack(size, columns, {position_keys, 1, padded_size}, position_panels_);
  }
}

Range Scores::band(Index first_query, Index count, Range seen) const {
  Index low = shift(first_query), high = low;
  for (Index query = first_query + 1; query < first_query + count; ++query) {
    low = std::min(low, shift(query));
    high = std::max(high, shift(query));
  }
  return {(seen.first + low) / PANEL * PANEL, round_up(seen.last + high, LANES)};
}

Range Scores::visible(Index first_query, Index count) const {
  int32_t low = INT32_MAX, high = -1, rank = INT32_MIN;
  for (Index at = query_index(first_query); at < query_index(first_query + count); ++at)
    if (call.query_document[at] >= 0) {
      low = std::min(low, call.query_document[at]);
      high = std::max(high, call.query_document[at]);
      rank = std::max(rank, call.query_rank[at]);
    }
  if (high < 0) return {};
  // The window cuts off the start of the block's lowest document and the end of its highest.
  int32_t earliest = INT32_MAX, latest = INT32_MIN;
  if (call.key_in_window)
    for (Index at = query_index(first_query); at < query_index(first_query + count); ++at) {
      if (call.query_document[at] == low)
        earliest = std::min<int32_t>(earliest, call.query_in_window[at] - call.radius);
      if (call.query_document[at] == high) latest = std::max<int32_t>(latest, call.query_in_window[at] + call.radius);
    }
  const auto needed = [&](Index key) {
    const Ints documents = load<Ints>(key_document_ + key);
    Ints near = (documents >= low) & (documents <= high) & (load<Ints>(key_rank_ + key) <= rank);
    if (call.key_in_window) {
      const Ints positions = load<Ints>(key_in_window_ + key);
      near &= ((documents > low) | (positions >= earliest)) & ((documents < high) | (positions <= latest));
    }
    return any(near);
  };
  Index first = 0, last = padded_keys;
  while (last > 0 && !needed(last - LANES)) last -= LANES;
  while (first < last && !needed(first)) first += LANES;
  return {first / PANEL * PANEL, last};
}

// What the private keys leave of a range. It is parted at the first gap, such as that between two copies of a text.
Spans Scores::narrowed(Index first_query, Index count, Range seen) const {
  Spans spans{};
  for (Index key = seen.first; key < seen.last; key += LANES) {
    const Ints documents = load<Ints>(key_document_ + key), ranks = load<Ints>(key_rank_ + key);
    const Ints highest = load<Ints>(key_private_ + key) != 0 ? ranks : Ints{} + INT32_MAX;
    Ints needed{};
    for (Index at = query_index(first_query); at < query_index(first_query + count); ++at)
      needed |=
          (documents == call.query_document[at]) & (ranks <= call.query_rank[at]) & (highest >= call.query_rank[at]);
    if (!any(needed)) continue;
    const Index panel = key / PANEL * PANEL;
    if (!spans.count || (spans.count == 1 && panel > spans.ranges[0].last)) spans.ranges[spans.count++].first = panel;
    spans.ranges[spans.count - 1].last = key + LANES;
  }
  spans.count = std::max(spans.count, 1);
  return spans;
}

void Scores::load_queries(Index first_query, Index count) {
  const float scale = call.scale;
  for (Index i = 0; i < count; ++i)
    each_span(size, [&](auto span) {
      const Floats q = span.read(query_row(call.q, first_query + i));
      const auto biased = [&](const float* bias) { return (q + span.read(bias + head * size)) * scale; };
      span.write(content_queries + i * padded_size, call.content_bias ? biased(call.content_bias) : q * scale);
      if (call.position_keys) span.write(position_queries + i * padded_size, biased(call.position_bias));
      if (call.segment_keys) span.write(segment_queries + i * padded_size, biased(call.segment_bias));
    });
}

void Scores::finish_row(Index query, Index index, Range seen, const float* by_offset) {
  const Index at = query_index(query);
  const int32_t document = call.query_document[at] < 0 ? INT32_MIN : call.query_document[at],
                rank = call.query_rank[at];
  const int32_t segment = call.segment_keys ? call.query_segment[at] : 0;
  const int32_t *documents = key_document_, *ranks = key_rank_,
                *segments = call.segment_keys ? &key_segment[0] : nullptr;
  Floats same{}, different{};
  if (segments) {
    same = splat(dot(segment_queries + index * padded_size, call.segment_keys + head * size, size));
    different = splat(dot(segment_queries + index * padded_size, call.segment_keys + (call.heads + head) * size, size));
  }
  float* scores = block + index * stride;
  if (by_offset) by_offset += shift(query);
  for (Index j = seen.first; j < seen.last; j += LANES) {
    Floats score = load(scores + j);
    if (by_offset) score += load(by_offset + j);
    if (segments) score += load<Ints>(segments + j) == segment ? same : different;
    score = load<Ints>(documents + j) == document ? score : splat(-INFINITY);
    store(scores + j, load<Ints>(ranks + j) <= rank ? score : splat(-INFINITY));
  }
}

void Scores::hide_outside_window(Index query, Index index, Range seen) {
  const uint32_t earliest = call.query_in_window[query_index(query)] - call.radius, extent = 2 * call.radius;
  const int32_t* positions = key_in_window_;
  float* scores = block + index * stride;
  // Before the window, the unsigned difference wraps round to a huge number.
  for (Index j = seen.first; j < seen.last; j += LANES)
    store(scores + j, load<Words>(positions + j) - earliest <= extent ? load(scores + j) : splat(-INFINITY));
}

void Scores::hide_private(Index query, Index index, Range seen) {
  const int32_t rank = call.query_rank[query_index(query)];
  const int32_t *ranks = key_rank_, *is_private = key_private_;
  float* scores = block + index * stride;
  for (Index j = seen.first; j < seen.last; j += LANES) {
    const Floats of_its_rank = load<Ints>(ranks + j) == rank ? load(scores + j) : splat(-INFINITY);
    store(scores + j, load<Ints>(is_private + j) != 0 ? of_its_rank : load(scores + j));
  }
}

Spans Scores::compute(Index first_query, Index count) {
  const Range seen = visible(first_query, count);
  const Spans spans = call.key_private ? narrowed(first_query, count, seen) : Spans{{seen}, 1};
  load_queries(first_query, count);
  for (const Range range : spans) compute_range(first_query, count, range);
  return spans;
}

void Scores::compute_range(Index first_query, Index count, Range seen) {
  for (Index i = 0; i < count; i += TILE_ROWS) {
    const Index rows = std::min<Index>(TILE_ROWS, count - i);
    multiply(rows, seen.size(), size, {content_queries + i * padded_size, padded_size, 1},
             Panels::packed(key_panels_, size).from(0, seen.first), {block + i * stride + seen.first, stride});
    if (call.position_keys) {
      const Range needed = band(first_query + i, rows, seen);
      multiply(rows, needed.size(), size, {position_queries + i * padded_size, padded_size, 1},
               Panels::packed(position_panels_, size).from(0, needed.first), {by_offset_ + needed.first, band_stride});
    }
    for (Index r = 0; r < rows; ++r) {
      const float* by_offset = call.position_keys ? by_offset_ + r * band_stride
                               : call.table       ? &by_offset_[0]
                                                  : nullptr;
      finish_row(first_query + i + r, i + r, seen, by_offset);
      if (call.key_in_window) hide_outside_window(first_query + i + r, i + r, seen);
      if (call.key_private) hide_private(first_query + i + r, i + r, seen);
    }
  }
}
