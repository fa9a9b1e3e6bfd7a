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
  kBytes,        // four unsigned bytes of one column, times two pairs of int16; the sums are int32
  kByteDot,      // the same, times four signed bytes
};

// Calls `body` with the format of a matrix's unpacked words, as a compile-time constant.
template <class Body>
INLINE auto with_format(const Layout& layout, Body body) {
  if (layout.storage == Storage::kFloat32) return body(std::integral_constant<Format, Format::kFloat32>{});
  if constexpr (kHasPairDot)
    if (!is_integer(layout.storage) && layout.rounds_inputs) return body(std::integral_constant<Format, Format::kPairDot>{});
  if (!is_integer(layout.storage)) return body(std::integral_constant<Format, Format::kInputPairs>{});
  if constexpr (kMayHaveByteDot)
    if (has_byte_dot()) return body(std::integral_constant<Format, Format::kByteDot>{});
  return body(std::integral_constant<Format, Format::kBytes>{});
}

template <Format format>
INLINE void add_words(Vec& sum, Words a, Words b) {
  if constexpr (format == Format::kByteDot)
    add_byte_dot(sum, a, b);
  else if constexpr (format == Format::kBytes)
    add_short_dot(sum, a, b);
  else if constexpr (format == Format::kPairDot)
    sum = pair_dot(a, b, sum);
  else
    add_product(sum, (Vec)a, (Vec)b);
}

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
    Words columns[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) columns[v] = (Words)column(v);
    UNROLL for (int r = 0; r < Rows; ++r)
      UNROLL for (int v = 0; v < Vectors; ++v) add_words<format>(sums[r][v], load<Word>(x + r * x_stride) + Words{}, columns[v]);
    ++x;
  };
  auto words = [&](int v) { return load<Words>(w + v * kLanes); };
  auto* next = static_cast<const char*>(ahead.from);
  if (depth <= 0) __builtin_unreachable();
  for (int k = 0; k < depth; ++k, w += w_stride, next += ahead.step) {
    UNROLL for (int line = 0; line < kLines; ++line) __builtin_prefetch(next + line * ahead.gap);
    if constexpr (format == Format::kFloat32 || format == Format::kPairDot || format == Format::kByteDot) {
      add_term(words);
    } else if constexpr (format == Format::kColumnPairs) {
      add_term([&](int v) { return v % 2 ? high_half(words(v / 2)) : low_half(words(v / 2)); });
    } else {
      constexpr bool kHalves = format == Format::kInputPairs;
      add_term([&](int v) { return kHalves ? (Words)low_half(words(v)) : even_bytes(words(v)); });
      asm("" : "+r"(w));  // read the words again: there is no register to keep them in
      add_term([&](int v) { return kHalves ? (Words)high_half(words(v)) : odd_bytes(words(v)); });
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
