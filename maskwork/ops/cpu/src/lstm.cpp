// ELMo's LSTM over all time steps. Sequences are time-major; the weights are packed once for all steps.
#include "tiles.h"

// Mirrored by lstm.py.
struct Lstm {
  Index batch, steps, cell, projection;
  double cell_clip, projection_clip;
  const int64_t* lengths;
  const float *recurrent_weight, *projection_weight;  // [4 * cell, projection], [projection, cell]
  float* gates;                                       // [steps, batch, 4 * cell]; activated by the forward pass
  float *h, *c;                                       // [steps + 1, batch, ...]: the first state, then each step's
  float* unprojected;                                 // [steps, batch, cell]
};

namespace {

// A weight matrix, packed for many products.
class Weights {
 public:
  Weights(Index depth, Index columns, Strided matrix)
      : depth_(depth), columns_(columns), memory_(depth * round_up(columns, PANEL)),
        panels_(pack(depth, columns, matrix, memory_)) {}

  // Called by every thread of a team.
  void apply(Index rows, const float* x, float* out, bool accumulate) const {
#pragma omp for schedule(static)
    for (Index j = 0; j < columns_; j += PANEL)
      for (Index k = 0; k < depth_; k += DEPTH)
        multiply(rows, std::min<Index>(PANEL, columns_ - j), std::min(DEPTH, depth_ - k), {x + k, depth_, 1},
                 panels_.from(k, j), {out + j, columns_, accumulate || k > 0});
  }

 private:
  static constexpr Index DEPTH = 128;
  Index depth_, columns_;
  Buffer<> memory_;
  Panels panels_;
};

INLINE Floats clip(Floats x, float limit) { return larger(splat(-limit), smaller(splat(limit), x)); }
INLINE Floats clip_backward(Floats gradient, Floats clipped, float limit) {
  return larger(clipped, -clipped) < limit ? gradient : Floats{};
}

}  // namespace

EXPORT void lstm_forward(const Lstm* call, Index threads) {
  const Index B = call->batch, C = call->cell, P = call->projection;
  const Weights recurrent(P, 4 * C, {call->recurrent_weight, 1, P}), projection(C, P, {call->projection_weight, 1, C});
#pragma omp parallel num_threads(threads)
  for (Index t = 0; t < call->steps; ++t) {
    recurrent.apply(B, call->h + t * B * P, call->gates + t * B * 4 * C, true);
#pragma omp for schedule(static)
    for (Index b = 0; b < B; ++b) {
      float *gates = call->gates + (t * B + b) * 4 * C, *before = call->c + (t * B + b) * C;
      each_span(C, [&](auto span) {
        const Floats i = sigmoid(span.read(gates)), j = hyperbolic_tangent(span.read(gates + C));
        const Floats f = sigmoid(span.read(gates + 2 * C) + 1.0f), o = sigmoid(span.read(gates + 3 * C));
        const Floats c =
            t < call->lengths[b] ? clip(f * span.read(before) + i * j, call->cell_clip) : span.read(before);
        span.write(gates, i);
        span.write(gates + C, j);
        span.write(gates + 2 * C, f);
        span.write(gates + 3 * C, o);
        span.write(before + B * C, c);
        span.write(call->unprojected + (t * B + b) * C, o * hyperbolic_tangent(c));
      });
    }
    projection.apply(B, call->unprojected + t * B * C, call->h + (t + 1) * B * P, false);
#pragma omp for schedule(static)
    for (Index b = 0; b < B; ++b) {
      float *before = call->h + (t * B + b) * P, *after = before + B * P;
      each_span(P, [&](auto span) {
        span.write(after, t < call->lengths[b] ? clip(span.read(after), call->projection_clip) : span.read(before));
      });
    }
  }
}

// `outputs` [steps, batch, projection] comes in as the outputs' gradient and leaves as that before the clip.
// `h` and `c` come in as the last state's gradients and leave as the first's.
EXPORT void lstm_backward(const Lstm* call, float* outputs, float* h, float* c, float* gate_gradients, Index threads) {
  const Index B = call->batch, C = call->cell, P = call->projection;
  const Weights recurrent(4 * C, P, {call->recurrent_weight, P, 1}), projection(P, C, {call->projection_weight, C, 1});
  Buffer<> unprojected(B * C);
#pragma omp parallel num_threads(threads)
  for (Index t = call->steps - 1; t >= 0; --t) {
#pragma omp for schedule(static)
    for (Index b = 0; b < B; ++b)
      each_span(P, [&](auto span) {
        const bool live = t < call->lengths[b];
        const Floats total = span.read(outputs + (t * B + b) * P) + span.read(h + b * P);
        const Floats clipped = span.read(call->h + ((t + 1) * B + b) * P);
        span.write(outputs + (t * B + b) * P, live ? clip_backward(total, clipped, call->projection_clip) : Floats{});
        span.write(h + b * P, live ? Floats{} : total);
      });
    projection.apply(B, outputs + t * B * P, unprojected, false);
#pragma omp for schedule(static)
    for (Index b = 0; b < B; ++b) {
      const float *gates = call->gates + (t * B + b) * 4 * C, *before = call->c + (t * B + b) * C;
      float* to = gate_gradients + (t * B + b) * 4 * C;
      if (t >= call->lengths[b]) {
        std::fill_n(to, 4 * C, 0.0f);
        continue;
      }
      each_span(C, [&](auto span) {
        const Floats i = span.read(gates), j = span.read(gates + C), f = span.read(gates + 2 * C),
                     o = span.read(gates + 3 * C);
        const Floats after = span.read(before + B * C), tanh_c = hyperbolic_tangent(after),
                     dm = span.read(unprojected + b * C);
        const Floats cell =
            clip_backward(span.read(c + b * C) + dm * o * (1.0f - tanh_c * tanh_c), after, call->cell_clip);
        span.write(to, cell * j * i * (1.0f - i));
        span.write(to + C, cell * i * (1.0f - j * j));
        span.write(to + 2 * C, cell * span.read(before) * f * (1.0f - f));
        span.write(to + 3 * C, dm * tanh_c * o * (1.0f - o));
        span.write(c + b * C, cell * f);
      });
    }
    recurrent.apply(B, gate_gradients + t * B * 4 * C, h, true);
  }
}
