#include "scores.h"

#include <tuple>

namespace {

// Turns scores into dropped, unnormalised probabilities; returns their sum before dropout, and the log-sum-exp.
std::pair<float, float> exponentiate(float* scores, Range seen, RowMask mask) {
  Floats peak = splat(-INFINITY), total{};
  for (Index j = seen.first; j < seen.last; j += LANES) peak = larger(peak, load(scores + j));
  const float top = largest_of(peak), reference = top == -INFINITY ? 0 : top;
  for (Index j = seen.first; j < seen.last; j += LANES) {
    const Floats weight = exponential(load(scores + j) - reference);
    total += weight;
    store(scores + j, weight * mask.at(j));
  }
  const float sum = sum_of(total);
  return {sum, sum == 0 ? 0 : reference + std::log(sum)};
}

void attend(Scores& scores, Range queries, Values out, float* lse) {
  Buffer<> mixed(std::min(QUERY_BLOCK, queries.size()) * scores.padded_size);
  float sums[QUERY_BLOCK];
  for (Index first = queries.first; first < queries.last; first += QUERY_BLOCK) {
    const Index count = std::min(QUERY_BLOCK, queries.last - first);
    const Range seen = scores.compute(first, count);
    for (Index i = 0; i < count; ++i)
      std::tie(sums[i], lse[first + i]) = exponentiate(scores.block + i * scores.stride, seen, scores.mask(first + i));
    multiply(count, scores.padded_size, seen.size(), {scores.block + seen.first, scores.stride, 1},
             Panels::row_major(scores.values, scores.padded_size).from(seen.first, 0), {mixed, scores.padded_size});
    for (Index i = 0; i < count; ++i) {
      const float share = sums[i] == 0 ? 0 : 1 / sums[i];
      each_span(scores.size, [&](auto span) {
        span.write(scores.query_row(out, first + i), span.read(mixed + i * scores.padded_size) * share);
      });
    }
  }
}

}  // namespace

// `lse` is [batch, heads, queries].
EXPORT void attention_forward(const Attention* call, Values out, float* lse, Index threads) {
  const Index pairs = call->batch * call->heads;
  if (!pairs || !call->queries) return;
  const Index parts = (threads + pairs - 1) / pairs, share = round_up((call->queries + parts - 1) / parts, QUERY_BLOCK);
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (Index task = 0; task < pairs * parts; ++task) {
    const Index pair = task / parts, first = task % parts * share;
    if (first >= call->queries) continue;
    Scores scores(*call, pair / call->heads, pair % call->heads);
    attend(scores, {first, std::min(first + share, call->queries)}, out, lse + pair * call->queries);
  }
}
