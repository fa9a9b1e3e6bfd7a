// Loops that show what the hardware can do at best, for `nemo-inference bench` to compare us with.
#pragma once

#include "tile.h"

namespace nemo {
namespace {

constexpr size_t kFetchDistance = 4096;

// Reads `count` words, a multiple of 1,024.
Word read_through(const Word* words, size_t count) {
  Words seen = {};
  for (size_t at = 0; at < count; at += 64) {
    UNROLL for (int line = 0; line < 64; line += 16) __builtin_prefetch(words + at + line + kFetchDistance / sizeof(Word));
    UNROLL for (int i = 0; i < 64; i += kLanes) seen ^= load<Words>(words + at + i);
  }
  return seen[0];
}

template <Format format>
int64_t repeat_products(int rounds) {
  Vec sums[kAccumulators] = {};
  Words a = {}, b = {};
  for (int round = 0; round < rounds; ++round)
    UNROLL for (Vec& sum : sums) {
      opaque(a);
      add_words<format>(sum, a, b);
    }
  UNROLL for (Vec& sum : sums) opaque(sum);
  return int64_t(rounds) * kAccumulators * kLanes * (format == Format::kFloat32 ? 1 : format == Format::kByteDot ? 4 : 2);
}

// Multiplies in registers with the instructions that such weights get, and returns the number of multiply-adds.
int64_t keep_multiplying(Storage storage, int rounds) {
  return with_format({storage, true}, [&](auto format) {
    return repeat_products<format == Format::kInputPairs ? Format::kFloat32 : format.value>(rounds);
  });
}

}  // namespace
}  // namespace nemo
