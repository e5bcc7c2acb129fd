// The two passes over a chunk of logits that fused/cross_entropy.py describes.
#include "vectors.h"

// Mirrored by cross_entropy.py. The fields from `first_id` on are those of `LossSettings`.
struct Chunk {
  Index rows, stride;
  Values logits;
  const int64_t* labels;
  float* statistics;  // [rows, 3]
  Index first_id, columns, unsmoothed;
  double label_mass, smoothing_mass, z_loss;

  // The logit of an id in a row, or zero if another shard has it.
  float logit_of(Values row, Index id) const { return holds(id) ? Span<false>{id - first_id, 1}.read(row)[0] : 0; }
  bool holds(Index id) const { return first_id <= id && id < first_id + columns; }
};

EXPORT void cross_entropy_statistics(const Chunk* chunk, Index threads) {
#pragma omp parallel for num_threads(threads) schedule(static)
  for (Index row = 0; row < chunk->rows; ++row) {
    const Values logits = chunk->logits + row * chunk->stride;
    Floats maxima = splat(-INFINITY), sum{}, sum_exp{};
    each_span(chunk->columns, [&](auto span) {
      const Floats logit = span.read(logits);
      maxima = larger(maxima, span.within(logit, -INFINITY));
      sum += logit;
    });
    const float row_max = largest_of(maxima), label_logit = chunk->logit_of(logits, chunk->labels[row]);
    each_span(chunk->columns, [&](auto span) { sum_exp += span.within(exponential(span.read(logits) - row_max)); });
    float* out = chunk->statistics + 3 * row;
    out[0] = row_max + std::log(sum_of(sum_exp));
    out[1] = label_logit;
    out[2] = sum_of(sum) - chunk->logit_of(logits, chunk->unsmoothed);
  }
}

EXPORT void cross_entropy_gradient(const Chunk* chunk, const float* weights, Index threads) {
#pragma omp parallel for num_threads(threads) schedule(static)
  for (Index row = 0; row < chunk->rows; ++row) {
    const Values logits = chunk->logits + row * chunk->stride;
    const Index label = chunk->labels[row], unsmoothed = chunk->unsmoothed;
    const float lse = chunk->statistics[3 * row], scale = weights[row] * (1 + 2 * chunk->z_loss * lse);
    const float to_label = weights[row] * chunk->label_mass, to_each = weights[row] * chunk->smoothing_mass;
    // Probabilities below e^-60 would turn into denormals once scaled, and slow the products that follow.
    const auto plain = [&](Floats logit) { return exponential(larger(splat(-60), logit - lse)) * scale - to_each; };
    const auto rewrite = [&](Index id, float logit) {
      const float target = (id == label ? to_label : 0) - (id == unsmoothed ? to_each : 0);
      if (chunk->holds(id)) Span<false>{id - chunk->first_id, 1}.write(logits, plain(splat(logit)) - target);
    };
    const float label_logit = chunk->logit_of(logits, label), unsmoothed_logit = chunk->logit_of(logits, unsmoothed);
    each_span(chunk->columns, [&](auto span) { span.write(logits, plain(span.read(logits))); });
    rewrite(label, label_logit);
    rewrite(unsmoothed, unsmoothed_logit);
    each_span(chunk->stride - chunk->columns, [&](auto span) { span.write(logits + chunk->columns, Floats{}); });
  }
}
