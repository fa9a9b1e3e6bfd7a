// The register tile under every matrix product, attention's two included.
#pragma once

#include <type_traits>

#include "simd.h"

namespace nemo {
namespace {

// What a word of the right-hand matrix holds.
enum class Format {
  kFloat32,
  kInputPairs,   // two inputs of one column, widened in registers
  kPairDot,      // the same, multiplied as they are by a left-hand side that is paired too
  kColumnPairs,  // one input of two columns, a vector apart
};

// Memory to fetch while a tile works: `step` bytes further at each depth, with `gap` between lines.
struct Ahead {
  const void* from;
  size_t step, gap;
};

// sums += x w. Each sum takes its terms one by one in input order, whatever Rows and Vectors are.
template <Format format, int Rows, int Vectors>
INLINE void accumulate(Vec (&sums)[Rows][Vectors], const float* x, size_t x_stride, const Word* w,
                       size_t w_stride, int depth, Ahead ahead) {
  constexpr int kLines = ceil_div(Vectors * sizeof(Vec) / (format == Format::kColumnPairs ? 2 : 1), 64);
  auto add_term = [&](auto column) __attribute__((always_inline)) {
    decltype(column(0)) columns[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) columns[v] = column(v);
    UNROLL for (int r = 0; r < Rows; ++r)
      UNROLL for (int v = 0; v < Vectors; ++v) {
        if constexpr (std::is_same_v<decltype(column(0)), Words>)
          sums[r][v] = pair_dot(load<Word>(x + r * x_stride) + Words{}, columns[v], sums[r][v]);
        else
          add_product(sums[r][v], splat(x[r * x_stride]), columns[v]);
      }
    ++x;
  };
  auto words = [&](int v) { return load<Words>(w + v * kLanes); };
  auto* next = static_cast<const char*>(ahead.from);
  for (int k = 0; k < depth; ++k, w += w_stride, next += ahead.step) {
    UNROLL for (int line = 0; line < kLines; ++line) __builtin_prefetch(next + line * ahead.gap);
    if constexpr (format == Format::kFloat32) {
      add_term([&](int v) { return (Vec)words(v); });
    } else if constexpr (format == Format::kPairDot) {
      add_term(words);
    } else if constexpr (format == Format::kColumnPairs) {
      add_term([&](int v) { return v % 2 ? high_half(words(v / 2)) : low_half(words(v / 2)); });
    } else {
      add_term([&](int v) { return low_half(words(v)); });
      asm("" : "+r"(w));  // read the words again: there is no register to keep them in
      add_term([&](int v) { return high_half(words(v)); });
    }
  }
}

// Calls `body` with `rows`, from 1 to kTileRows, as a compile-time constant.
template <int Rows = kTileRows, class Body>
INLINE void with_rows(int rows, Body body) {
  if (rows == Rows) return body(std::integral_constant<int, Rows>{});
  if constexpr (Rows > 1) with_rows<Rows - 1>(rows, body);
}

}  // namespace
}  // namespace nemo
