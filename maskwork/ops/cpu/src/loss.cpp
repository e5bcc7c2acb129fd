// The two passes over a chunk of logits that vocab_parallel_cross_entropy.py describes.
#include "vectors.h"

namespace {

float element(Values row, Index column) { return Span<false>{column, 1}.read(row)[0]; }

}  // namespace

EXPORT void loss_statistics(Index rows, Index columns, Values logits, const int64_t* labels, float* out, Index threads) {
#pragma omp parallel for num_threads(threads) schedule(static)
  for (Index row = 0; row < rows; ++row) {
    const Values values = logits + row * columns;
    Floats peak = splat(-INFINITY), sum{}, mass{};
    each_span(columns, [&](auto span) {
      const Floats logit = span.read(values);
      peak = larger(peak, span.within(logit, -INFINITY));
      sum += logit;
    });
    const float top = largest_of(peak);
    each_span(columns, [&](auto span) { mass += span.within(exponential(span.read(values) - top)); });
    out[row] = top + std::log(sum_of(mass));
    out[rows + row] = 0 <= labels[row] && labels[row] < columns ? element(values, labels[row]) : 0;
    out[2 * rows + row] = sum_of(sum);
  }
}

EXPORT void loss_gradient(Index rows, Index columns, Values logits, const int64_t* labels, const float* factors, Index threads) {
#pragma omp parallel for num_threads(threads) schedule(static)
  for (Index row = 0; row < rows; ++row) {
    const Values values = logits + row * columns;
    const float lse = factors[row], soft = factors[rows + row], hard = factors[2 * rows + row], flat = factors[3 * rows + row];
    // Probabilities below e^-60 would turn into denormals once scaled, and slow the products that follow.
    const auto gradient = [&](Floats logit) { return exponential(larger(splat(-60), logit - lse)) * soft - flat; };
    const bool labelled = 0 <= labels[row] && labels[row] < columns;
    const float gold = labelled ? element(values, labels[row]) : 0;
    each_span(columns, [&](auto span) { span.write(values, gradient(span.read(values))); });
    if (labelled) Span<false>{labels[row], 1}.write(values, gradient(splat(gold)) - hard);
  }
}
