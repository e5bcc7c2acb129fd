// The dropout hash that randomness.py defines.
#pragma once

#include "vectors.h"

struct Dropout {
  const int64_t* ids;  // null: no dropout
  uint64_t key;
  Index offset;
  Index threshold;
  double scale;

  uint64_t word(uint64_t counter) const {
    uint64_t z = counter * 0x9E3779B97F4A7C15u + key;
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9u;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBu;
    return z ^ (z >> 31);
  }
};

// One row's mask, as the factor that each element is multiplied by.
struct RowMask {
  const uint32_t* columns;
  uint32_t multiplier, addend;
  int32_t threshold;
  float scale;

  INLINE Floats at(Index column) const {
    if (!columns) return splat(1);
    return (Ints)(load<Words>(columns + column) * multiplier + addend) >= threshold ? splat(scale) : Floats{};
  }
};

// The masks of all rows, with the columns hashed once.
class Masks {
 public:
  Masks(const Dropout& drop, Index first_column, Index columns)
      : drop_(drop), columns_(drop.ids ? round_up(columns, LANES) : 0) {
    if (drop.ids)
      for (Index column = 0; column < columns; ++column) columns_[column] = drop.word(-1 - first_column - column);
  }

  RowMask row(Index index, Index head = 0) const {
    if (!drop_.ids) return {};
    const uint64_t word = drop_.word(uint64_t(drop_.ids[index]) * 4096 + head);
    return {columns_, uint32_t(word) | 1, uint32_t(word >> 32), int32_t(drop_.threshold), float(drop_.scale)};
  }

 private:
  Dropout drop_;
  Buffer<uint32_t> columns_;
};
