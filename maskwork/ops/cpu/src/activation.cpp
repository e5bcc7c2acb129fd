// Bias, activation, gate and dropout, fused into one pass over each row.
#include "rows.h"

// Mirrored by activation.py. The rows of x, of the gate and of their gradients are `stride` apart.
struct Activation {
  Index rows, channels, stride;
  Values x, bias, gate;
  Dropout drop;
};

namespace {

struct Activated {
  Floats value, slope;
};

INLINE Activated relu(Floats z) { return {z < 0 ? Floats{} : z, z > 0 ? splat(1) : Floats{}}; }

// The normal tail is Abramowitz and Stegun's 7.1.26, within 1e-7.
INLINE Activated gelu(Floats z) {
  const Floats t = 1.0f / (1.0f + 0.23164189f * larger(z, -z)), bell = exponential(-0.5f * z * z);
  const Floats series = -0.142248368f + t * (0.7107068705f + t * (-0.7265760135f + t * 0.5307027145f));
  const Floats tail = bell * t * (0.127414796f + t * series), cdf = z < 0 ? tail : 1.0f - tail;
  return {z * cdf, cdf + z * bell * 0.39894228f};
}

// (1 + tanh(u)) / 2 is sigmoid(2u), where u = sqrt(2 / pi) * (z + 0.044715 z^3).
INLINE Activated gelu_tanh(Floats z) {
  const Floats square = z * z, cdf = sigmoid(z * (1.5957691f + 0.0713548f * square));
  return {z * cdf, cdf + z * cdf * (1.0f - cdf) * (1.5957691f + 0.2140644f * square)};
}

INLINE Activated silu(Floats z) {
  const Floats share = sigmoid(z);
  return {z * share, share + z * share * (1.0f - share)};
}

template <Activated activate(Floats)>
void forward(const Activation call, Values out, Index threads) {
  const Masks masks(call.drop, call.drop.offset, call.channels);
  each_row(call.rows, call.channels, threads, [&](Index row, Index) {
    const RowMask mask = masks.row(row);
    const Values x = call.x + row * call.stride, gate = call.gate + row * call.stride, to = out + row * call.channels;
    each_span(call.channels, [&](auto span) {
      const Floats value = activate(call.bias ? span.read(x) + span.read(call.bias) : span.read(x)).value;
      span.write(to, (gate ? value * span.read(gate) : value) * mask.at(span.at));
    });
  });
}

template <Activated activate(Floats)>
void backward(const Activation call, Values grad_out, Values grad_x, Values grad_gate, float* grad_bias,
              Index threads) {
  const Masks masks(call.drop, call.drop.offset, call.channels);
  const Buffer<> bias_parts(call.bias ? PARTS * call.channels : 0);
  each_row(call.rows, call.channels, threads, [&](Index row, Index part) {
    const RowMask mask = masks.row(row);
    const Index at = row * call.stride;
    const Values x = call.x + at, gate = call.gate + at, dy = grad_out + row * call.channels;
    each_span(call.channels, [&](auto span) {
      const auto [value, slope] = activate(call.bias ? span.read(x) + span.read(call.bias) : span.read(x));
      Floats grad = span.read(dy) * mask.at(span.at);
      if (gate) {
        span.write(grad_gate + at, grad * value);
        grad *= span.read(gate);
      }
      span.write(grad_x + at, grad * slope);
      if (call.bias) span.add(bias_parts + part * call.channels, grad * slope);
    });
  });
  if (call.bias) sum_parts(bias_parts, call.channels, grad_bias);
}

}  // namespace

// Each activation exports NAME_forward and NAME_backward, so an unknown name finds no kernel.
#define EXPORT_ACTIVATION(NAME)                                                                         \
  EXPORT void NAME##_forward(const Activation* call, Values out, Index threads) {                       \
    forward<NAME>(*call, out, threads);                                                                 \
  }                                                                                                     \
  EXPORT void NAME##_backward(const Activation* call, Values dy, Values dx, Values dgate, float* dbias, \
                              Index threads) {                                                          \
    backward<NAME>(*call, dy, dx, dgate, dbias, threads);                                               \
  }

EXPORT_ACTIVATION(relu)
EXPORT_ACTIVATION(gelu)
EXPORT_ACTIVATION(gelu_tanh)
EXPORT_ACTIVATION(silu)
