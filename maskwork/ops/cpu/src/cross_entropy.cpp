// The passes over a chunk of logits that cross_entropy.py, distillation.py and sampling.py in fused/ describe.
#include "randomness.h"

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

// Mirrored by logits.py.
struct DivergenceChunk {
  Index rows, stride;
  Values student, teacher;
  float* statistics;  // [rows, 3]
  Index columns, teacher_columns;
  double coldness;
};

static float row_maximum(Values row, Index columns) {
  Floats maxima = splat(-INFINITY);
  each_span(columns, [&](auto span) { maxima = larger(maxima, span.within(span.read(row), -INFINITY)); });
  return largest_of(maxima);
}

EXPORT void divergence_statistics(const DivergenceChunk* chunk, Index threads) {
  const float coldness = chunk->coldness;
#pragma omp parallel for num_threads(threads) schedule(static)
  for (Index row = 0; row < chunk->rows; ++row) {
    const Values student = chunk->student + row * chunk->stride, teacher = chunk->teacher + row * chunk->stride;
    const float max_s = row_maximum(student, chunk->columns), max_t = row_maximum(teacher, chunk->teacher_columns);
    Floats sum_s{}, sum_t{}, differences{};
    each_span(chunk->columns,
              [&](auto span) { sum_s += span.within(exponential((span.read(student) - max_s) * coldness)); });
    each_span(chunk->teacher_columns, [&](auto span) {
      const Floats logit = span.read(teacher), share = span.within(exponential((logit - max_t) * coldness));
      sum_t += share;
      differences += share * (logit - span.read(student));
    });
    float* out = chunk->statistics + 3 * row;
    out[0] = max_s * coldness + std::log(sum_of(sum_s));
    out[1] = max_t * coldness + std::log(sum_of(sum_t));
    out[2] = chunk->teacher_columns ? coldness * sum_of(differences) / sum_of(sum_t) : 0;
  }
}

EXPORT void divergence_gradient(const DivergenceChunk* chunk, const float* weights, Index threads) {
  const float coldness = chunk->coldness;
#pragma omp parallel for num_threads(threads) schedule(static)
  for (Index row = 0; row < chunk->rows; ++row) {
    const Values student = chunk->student + row * chunk->stride, teacher = chunk->teacher + row * chunk->stride;
    const float lse_s = chunk->statistics[3 * row], lse_t = chunk->statistics[3 * row + 1], weight = weights[row];
    // Probabilities below e^-60 would turn into denormals once scaled, and slow the products that follow.
    const auto softmax = [&](Floats logit, float lse) {
      return exponential(larger(splat(-60), logit * coldness - lse));
    };
    const Index known = chunk->teacher_columns;
    each_span(known, [&](auto span) {
      span.write(teacher, weight * (softmax(span.read(student), lse_s) - softmax(span.read(teacher), lse_t)));
    });
    each_span(chunk->columns - known,
              [&](auto span) { span.write(teacher + known, weight * softmax(span.read(student + known), lse_s)); });
    each_span(chunk->stride - chunk->columns, [&](auto span) { span.write(teacher + chunk->columns, Floats{}); });
  }
}

EXPORT void noisy_maxima(Values logits, Index rows, Index stride, Index columns, const Dropout* noise, float* out,
                         Index threads) {
  const Masks hashes(*noise, noise->offset, columns);
#pragma omp parallel for num_threads(threads) schedule(static)
  for (Index row = 0; row < rows; ++row) {
    const RowMask hash = hashes.row(row);
    float best = -INFINITY;
    Index column = 0;
    each_span(columns, [&](auto span) {
      const Ints bits = (Ints)(load<Words>(hash.columns + span.at) * hash.multiplier + hash.addend);
      const Floats uniform = (__builtin_convertvector(bits >> 9, Floats) + (0x1p22f + 0.5f)) * 0x1p-23f;
      const Floats logit = span.read(logits + row * stride);
      // To win, -log(uniform) must be below exp(logit - best), and it is at least 1 - uniform. Few pass this test.
      const Floats margin = span.within(1.01f * exponential(logit - best) - (1.0f - uniform), -1);
      if (sum_of(margin > 0.0f ? splat(1) : Floats{}) == 0) return;
      for (int lane = 0; lane < span.count; ++lane) {
        const float score = margin[lane] > 0 ? logit[lane] - std::log(-std::log(uniform[lane])) : -INFINITY;
        if (score > best) best = score, column = span.at + lane;
      }
    });
    out[2 * row] = best;
    out[2 * row + 1] = noise->offset + column;
  }
}
