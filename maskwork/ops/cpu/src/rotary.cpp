// Each head's RMSNorm, if there is one, and its rotation, in one pass over queries or over keys.
#include "rows.h"

// Mirrored by rotary.py. Activations are contiguous [tokens, heads, 2 * half], and the tables [tokens, half].
struct Rotary {
  Index tokens, heads, half;
  const float *cos, *sin;
  const float* weight;  // null: no norm
  double eps;
};

namespace {

// Some channels of a head's first half, and their partners in the second.
struct Pair {
  Floats first, second;

  Pair operator*(Pair other) const { return {first * other.first, second * other.second}; }
  Pair operator*(float factor) const { return {first * factor, second * factor}; }
  Pair operator+(Pair other) const { return {first + other.first, second + other.second}; }
  Pair turned(Floats cos, Floats sin) const { return {first * cos - second * sin, second * cos + first * sin}; }
  Floats sum() const { return first + second; }
};

template <class Span, class Head>
INLINE Pair read_pair(Span span, Head head, Index half) {
  return {span.read(head), span.read(head + half)};
}

template <class Span, class Head>
INLINE void write_pair(Span span, Head head, Index half, Pair pair) {
  span.write(head, pair.first);
  span.write(head + half, pair.second);
}

INLINE float inverse_rms(Values head, Index half, float eps) {
  Floats squares{};
  each_span(2 * half, [&](auto span) { squares += span.read(head) * span.read(head); });
  return 1 / std::sqrt(sum_of(squares) / (2 * half) + eps);
}

}  // namespace

EXPORT void rotary_forward(const Rotary* given, Values x, Values out, Index threads) {
  const Rotary call = *given;
  const Index half = call.half, width = call.heads * 2 * half;
  each_row(call.tokens, width, threads, [&](Index token, Index) {
    const float *cos = call.cos + token * half, *sin = call.sin + token * half;
    for (Index at = token * width; at < (token + 1) * width; at += 2 * half) {
      const float rstd = call.weight ? inverse_rms(x + at, half, call.eps) : 1;
      each_span(half, [&](auto span) {
        Pair pair = read_pair(span, x + at, half);
        if (call.weight) pair = pair * rstd * read_pair(span, call.weight, half);
        write_pair(span, out + at, half, pair.turned(span.read(cos), span.read(sin)));
      });
    }
  });
}

// The gradient is turned back, which gives dy. Only a norm needs x.
// With wdy = weight * dy, its input gets rstd * (wdy - x_hat * mean(wdy * x_hat)).
EXPORT void rotary_backward(const Rotary* given, Values grad_out, Values x, Values grad_x, float* grad_weight,
                            Index threads) {
  const Rotary call = *given;
  const Index half = call.half, size = 2 * half, width = call.heads * size;
  const Buffer<> weight_parts(call.weight ? PARTS * size : 0);
  each_row(call.tokens, width, threads, [&](Index token, Index part) {
    const float *cos = call.cos + token * half, *sin = call.sin + token * half;
    for (Index at = token * width; at < (token + 1) * width; at += size) {
      const auto dy = [&](auto span) {
        return read_pair(span, grad_out + at, half).turned(span.read(cos), -span.read(sin));
      };
      if (!call.weight) {
        each_span(half, [&](auto span) { write_pair(span, grad_x + at, half, dy(span)); });
        continue;
      }
      const float rstd = inverse_rms(x + at, half, call.eps);
      float* own_part = weight_parts + part * size;
      Floats sum_wdy_x_hat{};
      each_span(half, [&](auto span) {
        const Pair dy_x_hat = dy(span) * read_pair(span, x + at, half) * rstd;
        write_pair(span, own_part, half, read_pair(span, own_part, half) + dy_x_hat);
        sum_wdy_x_hat += (dy_x_hat * read_pair(span, call.weight, half)).sum();
      });
      const float along_x = -rstd * sum_of(sum_wdy_x_hat) / size;
      each_span(half, [&](auto span) {
        const Pair wdy = dy(span) * read_pair(span, call.weight, half);
        write_pair(span, grad_x + at, half, (wdy + read_pair(span, x + at, half) * along_x) * rstd);
      });
    }
  });
  if (call.weight) sum_parts(weight_parts, size, grad_weight);
}
