// The loop over rows, and the sums over rows, that the norm and activation kernels share.
#pragma once

#include "randomness.h"

// Sums over rows go into this many partial sums, whatever the number of threads.
constexpr Index PARTS = 16;

// Calls `body(row, part)` for every row. One thread runs all the rows of a part.
template <class Body>
void each_row(Index rows, Index channels, Index threads, Body body) {
#pragma omp parallel for num_threads(threads) schedule(static) if (rows * channels > 1 << 14)
  for (Index part = 0; part < PARTS; ++part)
    for (Index row = rows * part / PARTS; row < rows * (part + 1) / PARTS; ++row) body(row, part);
}

// Sums `parts` [PARTS, channels] into `total` [channels].
inline void sum_parts(const float* parts, Index channels, float* total) {
  each_span(channels, [&](auto span) {
    Floats sum{};
    for (Index part = 0; part < PARTS; ++part) sum += span.read(parts + part * channels);
    span.write(total, sum);
  });
}
