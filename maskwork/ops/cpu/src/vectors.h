// Vectors as wide as the instruction set that this copy of the library is built for.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <new>

#define EXPORT extern "C" __attribute__((visibility("default")))
#define INLINE inline __attribute__((always_inline))

using Index = int64_t;

#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX2__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Words = uint32_t __attribute__((vector_size(4 * LANES)));
using Halves = uint16_t __attribute__((vector_size(2 * LANES)));

constexpr Index round_up(Index n, Index unit) { return (n + unit - 1) / unit * unit; }

// Subtracting zero folds away, unlike adding it.
INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
INLINE Floats smaller(Floats a, Floats b) { return a < b ? a : b; }

template <class Vector = Floats>
INLINE Vector load(const void* from) {
  Vector v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

INLINE void store(float* to, Floats v) { std::memcpy(to, &v, sizeof v); }
INLINE void add_to(float* to, Floats v) { store(to, load(to) + v); }

INLINE float sum_of(Floats v) {
  for (int half = LANES / 2; half; half /= 2)
    for (int lane = 0; lane < half; ++lane) v[lane] += v[lane + half];
  return v[0];
}

INLINE float largest_of(Floats v) {
  float best = v[0];
  for (int lane = 1; lane < LANES; ++lane) best = std::max(best, v[lane]);
  return best;
}

// Within two units in the last place. Exactly zero below -80, which keeps denormals out of later products.
INLINE Floats exponential(Floats x) {
  const Floats limited = x > 88.0f ? splat(88.0f) : x;
  const Floats shifted = limited * 1.44269504f + 12582912.0f;  // 1.5 * 2^23 rounds to an integer
  const Floats power = shifted - 12582912.0f;
  const Floats r = limited - power * 0.693359375f + power * 2.12194440e-4f;
  Floats series = r * 1.3814613e-3f + 8.3687099e-3f;
  series = series * r + 4.1668389e-2f;
  series = series * r + 1.6666521e-1f;
  series = series * r + 4.9999994e-1f;
  series = (series * r + 1.0f) * r + 1.0f;
  const Floats result = series * (Floats)(((Words)shifted + 127) << 23);
  return x < -80.0f ? Floats{} : result;
}

INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exponential(-x)); }
INLINE Floats hyperbolic_tangent(Floats x) { return 2.0f * sigmoid(x + x) - 1.0f; }

// A tensor's elements, in fp32 or bf16. A missing tensor is false.
struct Values {
  void* data;
  Index bf16;

  explicit operator bool() const { return data; }
  Values operator+(Index n) const { return {data ? static_cast<char*>(data) + n * (bf16 ? 2 : 4) : data, bf16}; }
};

// One vector's worth of a row: all its lanes, or the first `count` at the row's end.
template <bool WHOLE>
struct Span {
  Index at;
  int count;

  template <class Vector, class Element>
  INLINE Vector fetch(const Element* row) const {
    Vector v{};
    std::memcpy(&v, row + at, WHOLE ? sizeof v : count * sizeof(Element));
    return v;
  }
  template <class Vector, class Element>
  INLINE void put(Element* row, Vector v) const {
    std::memcpy(row + at, &v, WHOLE ? sizeof v : count * sizeof(Element));
  }

  INLINE Floats read(const float* row) const { return fetch<Floats>(row); }
  INLINE void write(float* row, Floats v) const { put(row, v); }
  INLINE void add(float* row, Floats v) const { put(row, read(row) + v); }

  INLINE Floats read(Values row) const {
    if (!row.bf16) return read(static_cast<const float*>(row.data));
    return (Floats)(__builtin_convertvector(fetch<Halves>(static_cast<const uint16_t*>(row.data)), Words) << 16);
  }
  INLINE void write(Values row, Floats v) const {
    if (!row.bf16) return put(static_cast<float*>(row.data), v);
    const Words bits = (Words)v, to_nearest_even = bits + 0x7FFF + ((bits >> 16) & 1);
    put(static_cast<uint16_t*>(row.data), __builtin_convertvector((v == v ? to_nearest_even : ~Words{}) >> 16, Halves));
  }

  // `v`, with `otherwise` in the lanes past the row's end.
  INLINE Floats within(Floats v, float otherwise = 0) const {
    if (!WHOLE)
      for (int lane = count; lane < LANES; ++lane) v[lane] = otherwise;
    return v;
  }
};

// Calls `body(span)` for each vector's worth of a row of this length.
template <class Body>
INLINE void each_span(Index length, Body body) {
  Index at = 0;
  for (; at + LANES <= length; at += LANES) body(Span<true>{at, LANES});
  if (at < length) body(Span<false>{at, int(length - at)});
}

// Zeroed scratch memory, aligned to a cache line.
template <class Element = float>
class Buffer {
 public:
  explicit Buffer(Index size) : data_(new (std::align_val_t{64}) Element[size]()) {}
  Buffer(const Buffer&) = delete;
  ~Buffer() { operator delete[](data_, std::align_val_t{64}); }
  operator Element*() const { return data_; }

 private:
  Element* data_;
};
