// The forward pass of attention, a block of queries at a time.
#include <tuple>

#include "scores.h"

namespace {

// Turns scores into dropped, unnormalised probabilities; returns their sum before dropout, and the log-sum-exp.
std::pair<float, float> exponentiate(float* scores, const Spans& spans, RowMask mask) {
  Floats maxima = splat(-INFINITY), total{};
  for (const Range seen : spans)
    for (Index j = seen.first; j < seen.last; j += LANES) maxima = larger(maxima, load(scores + j));
  const float row_max = largest_of(maxima), m_i = row_max == -INFINITY ? 0 : row_max;
  for (const Range seen : spans)
    for (Index j = seen.first; j < seen.last; j += LANES) {
      const Floats p = exponential(load(scores + j) - m_i);
      total += p;
      store(scores + j, p * mask.at(j));
    }
  const float sum = sum_of(total);
  return {sum, sum == 0 ? 0 : m_i + std::log(sum)};
}

void attend(Scores& scores, Range queries, Values out, float* lse) {
  Buffer<> acc(std::min(QUERY_BLOCK, queries.size()) * scores.padded_size);
  float l_i[QUERY_BLOCK];
  for (Index first = queries.first; first < queries.last; first += QUERY_BLOCK) {
    const Index count = std::min(QUERY_BLOCK, queries.last - first);
    const Spans spans = scores.compute(first, count);
    for (Index i = 0; i < count; ++i)
      std::tie(l_i[i], lse[first + i]) = exponentiate(scores.block + i * scores.stride, spans, scores.mask(first + i));
    for (const Range& seen : spans)
      multiply(count, scores.padded_size, seen.size(), {scores.block + seen.first, scores.stride, 1},
               Panels::row_major(scores.values, scores.padded_size).from(seen.first, 0),
               {acc, scores.padded_size, &seen != spans.begin()});
    for (Index i = 0; i < count; ++i) {
      const float inverse = l_i[i] == 0 ? 0 : 1 / l_i[i];
      each_span(scores.size, [&](auto span) {
        span.write(scores.query_row(out, first + i), span.read(acc + i * scores.padded_size) * inverse);
      });
    }
  }
}

}  // namespace

// `lse` is [batch, heads, queries].
EXPORT void attention_forward(const Attention* call, Values out, float* lse, Index threads) {
  const Index pairs = call->batch * call->kv_heads;
  if (!pairs || !call->queries) return;
  const Index parts = (threads + pairs - 1) / pairs, share = round_up((call->queries + parts - 1) / parts, QUERY_BLOCK);
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (Index task = 0; task < pairs * parts; ++task) {
    const Index pair = task / parts, first = task % parts * share;
    if (first >= call->queries) continue;
    Scores scores(*call, pair / call->kv_heads, pair % call->kv_heads);
    scores.each_head([&] {
      float* own_lse = lse + (scores.row * call->heads + scores.head) * call->queries;
      attend(scores, {first, std::min(first + share, call->queries)}, out, own_lse);
    });
  }
}
