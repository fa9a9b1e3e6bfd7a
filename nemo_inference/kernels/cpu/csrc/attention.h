// Paged attention: one kernel for prefill and decode, which reads every key from the cache.
//
// A query's scores are all computed before its softmax. Keys outside its view get a weight of
// exactly 0, so the other queries of a tile, which widen the range of keys, change none of its sums.
#pragma once

#include <algorithm>

#include "pointwise.h"
#include "tile.h"

namespace nemo {
namespace {

INLINE Word* keys_of(const PagedAttention& a, int block, int kv_head) {
  return a.cache + block * a.block_stride + size_t(kv_head) * kBlockTokens * (a.key_depth + a.value_words);
}
INLINE Word* values_of(const PagedAttention& a, int block, int kv_head) {
  return keys_of(a, block, kv_head) + kBlockTokens * a.key_depth;
}
INLINE float* head_of(const PagedAttention& a, int token, int kv_head, int head) {
  return a.qkv + ((size_t(token) * a.kv_heads + kv_head) * a.heads_per_kv() + head) * a.head_size;
}

void rotate(const PagedAttention& a, int token, float* head) {
  const int pairs = a.rotary_pairs;
  const float *cos = a.cos_sin + size_t(token) * 2 * pairs, *sin = cos + pairs;
  if (a.interleaved) {
    for (int i = 0; i < pairs; ++i) {
      float x = head[2 * i], y = head[2 * i + 1];
      head[2 * i] = x * cos[i] - y * sin[i], head[2 * i + 1] = y * cos[i] + x * sin[i];
    }
    return;
  }
  for (int i = 0; i < pairs; i += kLanes) {
    int left = pairs - i;
    Vec x = load_some(head + i, left), y = load_some(head + pairs + i, left);
    Vec c = load_some(cos + i, left), s = load_some(sin + i, left);
    store_some(head + i, left, x * c - y * s), store_some(head + pairs + i, left, y * c + x * s);
  }
}

// Norms and rotates a token's queries and keys in place, and writes its keys and values to the cache.
void cache_token(const PagedAttention& a, int token, TokenPlace place) {
  const int size = a.head_size, block = a.block(place.blocks, place.position / kBlockTokens), slot = place.position % kBlockTokens;
  for (int kv_head = 0; kv_head < a.kv_heads; ++kv_head) {
    for (int h = 0; h <= a.queries_per_kv; ++h) {
      float* head = head_of(a, token, kv_head, h);
      const NormWeights& norm = h < a.queries_per_kv ? a.query_norm : a.key_norm;
      if (norm.scale) normalize(norm, head, size, head);
      rotate(a, token, head);
    }
    float *key = head_of(a, token, kv_head, a.queries_per_kv), *value = key + size - a.latent_size;
    if (a.value_norm.scale) normalize(a.value_norm, value, size, value);
    auto key_bits = [&](int i) { return i < size ? load<Word>(key + i) : 0; };
    auto value_bits = [&](int i) { return (Words)load_some(value + i, a.value_size() - i); };
    Word *keys = keys_of(a, block, kv_head) + slot, *values = values_of(a, block, kv_head) + slot * a.value_words;
    for (int k = 0; k < a.key_depth; ++k)
      keys[k * kBlockTokens] = a.bfloat16 ? pair(key_bits(2 * k), key_bits(2 * k + 1)) : key_bits(k);
    for (int i = 0; i < a.value_words; i += kLanes)
      store(values + i, a.bfloat16 ? pair(value_bits(2 * i), value_bits(2 * i + kLanes)) : value_bits(i));
  }
}

// One tile's view of its sequence and of its scratch memory.
struct Sweep {
  const int32_t* blocks;
  int kv_head, begin, end;  // keys from `begin` up to `end` matter to some query
  float *queries, *mixed;  // [rows][width]
  float* scores;           // [rows][score stride], by position
  size_t width, value_width, score_stride;
};

template <int Rows>
constexpr int kWidest = Rows * 4 <= kAccumulators ? 4 : 2;

template <Format format, int Rows>
__attribute__((noinline)) void score_keys(const PagedAttention& a, const Sweep& s) {
  constexpr int kVectors = std::min(kWidest<Rows>, kBlockTokens / kLanes), kKeys = kVectors * kLanes;
  for (int at = s.begin / kKeys * kKeys; at < s.end; at += kKeys) {
    int index = at / kBlockTokens, slot = at % kBlockTokens;
    const Word* next = (index + 1) * kBlockTokens < s.end ? keys_of(a, a.block(s.blocks, index + 1), s.kv_head)
                                                          : values_of(a, a.block(s.blocks, s.begin / kBlockTokens), s.kv_head);
    Vec sums[Rows][kVectors] = {};
    accumulate<format>(sums, s.queries, s.width, keys_of(a, a.block(s.blocks, index), s.kv_head) + slot, kBlockTokens,
                       a.key_depth, {next + slot, kBlockTokens * sizeof(Word), 64});
    UNROLL for (int r = 0; r < Rows; ++r)
      UNROLL for (int v = 0; v < kVectors; ++v) store(s.scores + r * s.score_stride + at + v * kLanes, sums[r][v]);
  }
}

// Turns the scores of positions `first` to `last` into weights, zeroes the rest, and returns their sum.
// The rest may be anything, such as the score of a key that the block's last owner left.
float weigh(const Sweep& s, float* scores, int first, int last, float soft_cap, const float* sink) {
  const int begin = s.begin / kLanes * kLanes;
  for (int at = begin; soft_cap && at < s.end; at += kLanes) store(scores + at, capped(load(scores + at), soft_cap));
  Vec top = splat(-INFINITY), sum = {};
  for (int at = begin; at < s.end; at += kLanes) {
    Vec score = load(scores + at);
    if (at < first || at + kLanes > last) {
      Ints position = lane_numbers() + at;
      score = ((position >= first) & (position <= last)) ? score : splat(-INFINITY);
      store(scores + at, score);
    }
    top = max(top, score);
  }
  float peak = lane_max(sink ? max(top, splat(*sink)) : top);
  for (int at = begin; at < s.end; at += kLanes) {
    Vec weight = exp(load(scores + at) - peak);
    store(scores + at, weight), sum += weight;
  }
  return sink ? lane_sum(sum) + exp(splat(*sink - peak))[0] : lane_sum(sum);
}

// Adds `count` weighted values of one block to the channels from `channel` on.
template <Format format, int Rows, int Vectors>
INLINE void mix_channels(const PagedAttention& a, const Sweep& s, int at, int count, size_t channel, const Word* values,
                         const Word* next) {
  size_t word = format == Format::kFloat32 ? channel : channel / 2;
  Vec sums[Rows][Vectors];
  UNROLL for (int r = 0; r < Rows; ++r)
    UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = load(s.mixed + r * s.width + channel + v * kLanes);
  accumulate<format>(sums, s.scores + at, s.score_stride, values + word, a.value_words, count,
                     {next + word, a.value_words * sizeof(Word), 64});
  UNROLL for (int r = 0; r < Rows; ++r)
    UNROLL for (int v = 0; v < Vectors; ++v) store(s.mixed + r * s.width + channel + v * kLanes, sums[r][v]);
}

template <Format format, int Rows>
__attribute__((noinline)) void mix_values(const PagedAttention& a, const Sweep& s) {
  for (int at = s.begin, stop; at < s.end; at = stop) {
    int index = at / kBlockTokens;
    stop = std::min(s.end, (index + 1) * kBlockTokens);
    const Word* values = values_of(a, a.block(s.blocks, index), s.kv_head) + at % kBlockTokens * a.value_words;
    const Word* next = stop < s.end ? values_of(a, a.block(s.blocks, index + 1), s.kv_head) : values;
    size_t channel = 0;
    for (; channel + kWidest<Rows> * kLanes <= s.value_width; channel += kWidest<Rows> * kLanes)
      mix_channels<format, Rows, kWidest<Rows>>(a, s, at, stop - at, channel, values, next);
    if (channel < s.value_width) mix_channels<format, Rows, 2>(a, s, at, stop - at, channel, values, next);
  }
}

void attend(const PagedAttention& a, const TokenPlace* places, QueryTile tile, float* scratch) {
  auto token = [&](int r) { return (tile.first + r) / a.queries_per_kv; };
  auto head = [&](int r) { return (tile.first + r) % a.queries_per_kv; };
  auto last = [&](int r) { return places[token(r)].position; };
  auto first = [&](int r) { return a.window ? std::max(0, last(r) + 1 - a.window) : 0; };
  const int size = a.head_size, end = last(tile.count - 1) + 1;
  const size_t width = round_up(size, 2 * kLanes), area = kTileRows * width;
  // The extra line in the stride keeps the rows of scores from sharing cache sets.
  Sweep s{places[token(0)].blocks, tile.kv_head, first(0), end, scratch, scratch + area, scratch + 2 * area,
          width, size_t(round_up(a.value_size(), 2 * kLanes)), size_t(round_up(end, kBlockTokens) + 16)};

  for (int r = 0; r < tile.count; ++r) {
    const float* query = head_of(a, token(r), tile.kv_head, head(r));
    const float scale = a.scale * (a.scaling_period ? 1 + a.scaling_beta * log1pf(last(r) / a.scaling_period) : 1);
    for (int i = 0; i < int(width); i += kLanes) {
      store(s.queries + r * width + i, load_some(query + i, size - i) * scale);
      store(s.mixed + r * width + i, Vec{});
    }
  }
  float totals[kTileRows];
  with_rows(tile.count, [&](auto Rows) {
    a.bfloat16 ? score_keys<Format::kInputPairs, Rows>(a, s) : score_keys<Format::kFloat32, Rows>(a, s);
    for (int r = 0; r < Rows; ++r) {
      const float* sink = a.sinks ? a.sinks + tile.kv_head * a.queries_per_kv + head(r) : nullptr;
      totals[r] = weigh(s, s.scores + r * s.score_stride, first(r), last(r), a.soft_cap, sink);
    }
    a.bfloat16 ? mix_values<Format::kColumnPairs, Rows>(a, s) : mix_values<Format::kFloat32, Rows>(a, s);
  });
  for (int r = 0, values = a.value_size(); r < tile.count; ++r) {
    float* out = a.out + ((size_t(token(r)) * a.kv_heads + tile.kv_head) * a.queries_per_kv + head(r)) * values;
    for (int i = 0; i < values; i += kLanes) store_some(out + i, values - i, load(s.mixed + r * width + i) / totals[r]);
  }
}

}  // namespace
}  // namespace nemo
