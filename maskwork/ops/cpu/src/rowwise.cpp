// Bias, dropout, residual, norm and activation, fused into one pass over each row.
#include "randomness.h"

namespace {

// Sums over rows go into this many partial sums, whatever the number of threads.
constexpr Index PARTS = 16;

template <class Body>
void each_row(Index rows, Index channels, Index threads, Body body) {
#pragma omp parallel for num_threads(threads) schedule(static) if (rows * channels > 1 << 14)
  for (Index part = 0; part < PARTS; ++part)
    for (Index row = rows * part / PARTS; row < rows * (part + 1) / PARTS; ++row) body(row, row * channels, part * channels);
}

// `parts` is [count, PARTS, channels], and `totals` [count, channels].
void add_parts(const float* parts, Index count, Index channels, float* totals) {
  for (Index index = 0; index < count; ++index)
    each_span(channels, [&](auto span) {
      Floats total{};
      for (Index part = 0; part < PARTS; ++part) total += span.read(parts + (index * PARTS + part) * channels);
      span.write(totals + index * channels, total);
    });
}

enum Kind { RELU, GELU, GELU_TANH };

struct Activated {
  Floats value, slope;
};

INLINE Activated activate(Index kind, Floats z) {
  if (kind == RELU) return {z < 0 ? Floats{} : z, z > 0 ? splat(1) : Floats{}};
  if (kind == GELU_TANH) {
    const Floats square = z * z, s = sigmoid(z * (1.5957691f + 0.0713548f * square));
    return {z * s, s + z * s * (1.0f - s) * (1.5957691f + 0.2140644f * square)};
  }
  // The normal tail by Abramowitz and Stegun's 7.1.26, within 1e-7.
  const Floats t = 1.0f / (1.0f + 0.23164189f * larger(z, -z)), bell = exponential(-0.5f * z * z);
  const Floats tail = bell * t * (0.127414796f + t * (-0.142248368f + t * (0.7107068705f + t * (-0.7265760135f + t * 0.5307027145f))));
  const Floats cumulative = z < 0 ? tail : 1.0f - tail;
  return {z * cumulative, cumulative + z * bell * 0.39894228f};
}

}  // namespace

// `moments` is [rows, 2]: the mean, and the inverse standard deviation.
EXPORT void add_norm_forward(Index rows, Index channels, Values x, Values bias, Values residual, const Dropout* drop,
                             Values weight, Values norm_bias, double eps, Index rms, Values total, Values normed,
                             float* moments, Index threads) {
  const Masks masks(*drop, drop->offset, channels);
  each_row(rows, channels, threads, [&](Index row, Index at, Index) {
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
    const float inverse = 1 / std::sqrt(sum_of(squares) / channels + float(eps));
    each_span(channels, [&](auto span) {
      const Floats scaled = (span.read(input) - mean) * inverse * span.read(weight);
      span.write(normed + at, norm_bias ? scaled + span.read(norm_bias) : scaled);
    });
    moments[2 * row] = mean;
    moments[2 * row + 1] = inverse;
  });
}

// `totals` is [3, channels], for the bias, the weight and the norm's bias.
EXPORT void add_norm_backward(Index rows, Index channels, Values grad_total, Values grad_normed, Values total,
                              const float* moments, Values weight, const Dropout* drop, Index rms, Values grad_x,
                              Values grad_residual, float* totals, Index threads) {
  const Masks masks(*drop, drop->offset, channels);
  const Buffer<> sums(3 * PARTS * channels);
  each_row(rows, channels, threads, [&](Index row, Index at, Index part) {
    const RowMask mask = masks.row(row);
    const float mean = grad_normed ? moments[2 * row] : 0, inverse = grad_normed ? moments[2 * row + 1] : 0;
    Floats plain{}, aligned{};
    if (grad_normed)
      each_span(channels, [&](auto span) {
        const Floats gradient = span.read(grad_normed + at), unit = (span.read(total + at) - mean) * inverse;
        span.add(sums + PARTS * channels + part, gradient * unit);
        span.add(sums + 2 * PARTS * channels + part, gradient);
        plain += gradient * span.read(weight);
        aligned += gradient * span.read(weight) * unit;
      });
    const float shift = rms ? 0 : sum_of(plain) / channels, stretch = sum_of(aligned) / channels;
    each_span(channels, [&](auto span) {
      Floats gradient = grad_total ? span.read(grad_total + at) : Floats{};
      if (grad_normed) {
        const Floats unit = (span.read(total + at) - mean) * inverse;
        gradient += (span.read(grad_normed + at) * span.read(weight) - shift - unit * stretch) * inverse;
      }
      if (grad_residual) span.write(grad_residual + at, gradient);
      gradient *= mask.at(span.at);
      span.write(grad_x + at, gradient);
      span.add(sums + part, gradient);
    });
  });
  add_parts(sums, 3, channels, totals);
}

EXPORT void activation_forward(Index rows, Index channels, Values x, Values bias, Index kind, Values gate,
                               const Dropout* drop, Values out, Index threads) {
  const Masks masks(*drop, drop->offset, channels);
  each_row(rows, channels, threads, [&](Index row, Index at, Index) {
    const RowMask mask = masks.row(row);
    each_span(channels, [&](auto span) {
      const Floats value = activate(kind, bias ? span.read(x + at) + span.read(bias) : span.read(x + at)).value;
      span.write(out + at, (gate ? value * span.read(gate + at) : value) * mask.at(span.at));
    });
  });
}

EXPORT void activation_backward(Index rows, Index channels, Values upstream, Values x, Values bias, Index kind,
                                Values gate, const Dropout* drop, Values grad_x, Values grad_gate, float* grad_bias,
                                Index threads) {
  const Masks masks(*drop, drop->offset, channels);
  const Buffer<> sums(bias ? PARTS * channels : 0);
  each_row(rows, channels, threads, [&](Index row, Index at, Index part) {
    const RowMask mask = masks.row(row);
    each_span(channels, [&](auto span) {
      const auto [value, slope] = activate(kind, bias ? span.read(x + at) + span.read(bias) : span.read(x + at));
      Floats gradient = span.read(upstream + at) * mask.at(span.at);
      if (gate) {
        span.write(grad_gate + at, gradient * value);
        gradient *= span.read(gate + at);
      }
      span.write(grad_x + at, gradient * slope);
      if (bias) span.add(sums + part, gradient * slope);
    });
  });
  if (bias) add_parts(sums, 1, channels, grad_bias);
}
