// The two products of a LoRA adapter's term, in float32. Each takes one row, so no other row can affect it.
#pragma once

#include "unpacking.h"

namespace nemo {
namespace {

template <bool kHalves>
constexpr int kPairWords = kHalves ? kLanes : 2 * kLanes;

// Reads a pair of vectors, and moves on.
template <bool kHalves>
INLINE void next_pair(const Word*& from, Vec& first, Vec& second) {
  first = kHalves ? low_half(load<Words>(from)) : load(from);
  second = kHalves ? high_half(load<Words>(from)) : load(from + kLanes);
  from += kPairWords<kHalves>;
}

template <bool kHalves>
void shrink_as(const LowRank& term, const float* row, int first_rank, float* shrunk) {
  constexpr int kAheadWords = 1024;
  const Word* down = term.down + first_rank * ceil_div(term.inputs, 2 * kLanes) * kPairWords<kHalves>;
  Vec sums[kRanksAtOnce] = {};
  auto add = [&](Vec x, Vec next_x) __attribute__((always_inline)) {
    UNROLL for (int at = 0; at < kRanksAtOnce * kPairWords<kHalves>; at += 16) __builtin_prefetch(down + kAheadWords + at);
    UNROLL for (Vec& sum : sums) {
      Vec first, second;
      next_pair<kHalves>(down, first, second);
      sum = fma(next_x, second, fma(x, first, sum));
    }
  };
  int left = term.inputs;
  for (; left >= 2 * kLanes; left -= 2 * kLanes, row += 2 * kLanes) add(load(row), load(row + kLanes));
  if (left) add(load_some(row, left), load_some(row + kLanes, left - kLanes));
  UNROLL for (int n = 0; n < kRanksAtOnce; ++n) shrunk[first_rank + n] = lane_sum(sums[n]);
}

// kRanksAtOnce values of `down` times the row.
void shrink(const LowRank& term, const float* row, int first_rank, float* shrunk) {
  (term.halves ? shrink_as<true> : shrink_as<false>)(term, row, first_rank, shrunk);
}

INLINE size_t up_panel_words(const LowRank& term) { return size_t(term.span) * kPanelColumns >> term.halves; }

// Each column's term is one chain in the rank's order, so the zeros around a span change no bit.
template <bool kHalves>
INLINE void expand(const LowRank& term, const float* shrunk, int panel, Vec* sums) {
  const Word* up = term.up + panel * up_panel_words(term);
  Vec added[kPanelVectors] = {};
  const float* x[kPanelVectors];
  UNROLL for (int v = 0; v < kPanelVectors; ++v) x[v] = shrunk + term.firsts[panel * kPanelVectors + v];
  for (int k = 0; k < term.span; k += 2)
    UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      Vec first, second;
      next_pair<kHalves>(up, first, second);
      added[v] = fma(splat(x[v][k + 1]), second, fma(splat(x[v][k]), first, added[v]));
    }
  UNROLL for (int v = 0; v < kPanelVectors; ++v) sums[v] += added[v];
}

__attribute__((noinline)) void add_terms(const Product& product, int panel, int first_row, int rows, Vec (*sums)[kPanelVectors]) {
  for (int r = 0; r < rows; ++r)
    if (const auto [term, shrunk] = product.terms[product.y_row(first_row + r)]; term)
      term->halves ? expand<true>(*term, shrunk, panel, sums[r]) : expand<false>(*term, shrunk, panel, sums[r]);
}

// The share `part` of `parts` of what `add_terms` will read.
__attribute__((noinline)) void fetch_terms(const Product& product, int panel, int first_row, int rows, int part, int parts) {
  const LowRank* last = nullptr;
  for (int r = first_row + rows * part / parts, end = first_row + rows * (part + 1) / parts; r < end; ++r) {
    const LowRank* term = product.terms[product.y_row(r)].term;
    if (!term || term == last) continue;
    const size_t words = up_panel_words(*(last = term));
    for (size_t at = 0; at < words; at += 16) __builtin_prefetch(term->up + panel * words + at, 0, 2);
    asm volatile("");  // or the compiler would drop a call that only fetches
  }
}

}  // namespace
}  // namespace nemo
