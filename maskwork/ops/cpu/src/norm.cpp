// Bias, dropout, residual and norm, fused into one pass over each row. fused/norm.py describes the tensors.
#include "rows.h"

EXPORT void add_norm_forward(Index rows, Index channels, Values x, Values bias, Values residual, const Dropout* drop,
                             Values weight, Values norm_bias, double eps, Index rms, Values total, Values normed,
                             float* moments, Index threads) {
  const Masks masks(*drop, drop->offset, channels);
  each_row(rows, channels, threads, [&](Index row, Index) {
    const Index at = row * channels;
    const RowMask mask = masks.row(row);
    if (total)
      each_span(channels, [&](auto span) {
        const Floats dropped = (bias ? span.read(x + at) + span.read(bias) : span.read(x + at)) * mask.at(span.at);
        span.write(total + at, residual ? dropped + span.read(residual + at) : dropped);
      });
    if (!weight) return;
    const Values input = (total ? total : x) + at;
    Floats sum{}, squares{};
    if (!rms) each_span(channels, [&](auto span) { sum += span.read(input); });
    const float mean = sum_of(sum) / channels;
    each_span(channels, [&](auto span) {
      const Floats centred = span.within(span.read(input) - mean);
      squares += centred * centred;
    });
    const float rstd = 1 / std::sqrt(sum_of(squares) / channels + float(eps));
    each_span(channels, [&](auto span) {
      const Floats scaled = (span.read(input) - mean) * rstd * span.read(weight);
      span.write(normed + at, norm_bias ? scaled + span.read(norm_bias) : scaled);
    });
    moments[2 * row] = mean;
    moments[2 * row + 1] = rstd;
  });
}

// `sums` is [3, channels]: the gradients of the bias, the weight and the norm's bias.
// With wdy = weight * dy, the norm's input gets rstd * (wdy - mean(wdy) - x_hat * mean(wdy * x_hat)).
EXPORT void add_norm_backward(Index rows, Index channels, Values grad_total, Values grad_normed, Values total,
                              const float* moments, Values weight, const Dropout* drop, Index rms, Values grad_x,
                              Values grad_residual, float* sums, Index threads) {
  const Masks masks(*drop, drop->offset, channels);
  const Buffer<> bias_parts(PARTS * channels), weight_parts(PARTS * channels), norm_bias_parts(PARTS * channels);
  each_row(rows, channels, threads, [&](Index row, Index part) {
    const Index at = row * channels;
    const RowMask mask = masks.row(row);
    const float mean = grad_normed ? moments[2 * row] : 0, rstd = grad_normed ? moments[2 * row + 1] : 0;
    Floats sum_wdy{}, sum_wdy_x_hat{};
    if (grad_normed)
      each_span(channels, [&](auto span) {
        const Floats dy = span.read(grad_normed + at), x_hat = (span.read(total + at) - mean) * rstd;
        span.add(weight_parts + part * channels, dy * x_hat);
        span.add(norm_bias_parts + part * channels, dy);
        sum_wdy += dy * span.read(weight);
        sum_wdy_x_hat += dy * span.read(weight) * x_hat;
      });
    const float mean_wdy = rms ? 0 : sum_of(sum_wdy) / channels, mean_wdy_x_hat = sum_of(sum_wdy_x_hat) / channels;
    each_span(channels, [&](auto span) {
      Floats grad = grad_total ? span.read(grad_total + at) : Floats{};
      if (grad_normed) {
        const Floats x_hat = (span.read(total + at) - mean) * rstd;
        grad += (span.read(grad_normed + at) * span.read(weight) - mean_wdy - x_hat * mean_wdy_x_hat) * rstd;
      }
      if (grad_residual) span.write(grad_residual + at, grad);
      grad *= mask.at(span.at);
      span.write(grad_x + at, grad);
      span.add(bias_parts + part * channels, grad);
    });
  });
  sum_parts(bias_parts, channels, sums);
  sum_parts(weight_parts, channels, sums + channels);
  sum_parts(norm_bias_parts, channels, sums + 2 * channels);
}
