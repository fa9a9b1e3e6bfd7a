// Paged attention: one kernel for prefill and decode, which reads every key from the cache.
//
// The softmax is online, over spans of positions that do not depend on the batch. Keys outside a query's view get a
// weight of exactly 0, so the other queries of its tile, which widen the range of keys, change none of its sums.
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
// A token at an odd position must follow the one before it.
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
    if (kHasPairDot && a.bfloat16) {
      // The first of a pair clears the second's half: a weight of 0 would not cancel a NaN that was left there.
      values -= slot % 2 * a.value_words;
      for (int i = 0; i < 2 * a.value_words; i += kLanes)
        store(values + i, slot % 2 ? merge(0xffff, load<Words>(values + i), pair(Words{}, value_bits(i))) : pair(value_bits(i), Words{}));
    } else {
      for (int i = 0; i < a.value_words; i += kLanes)
        store(values + i, a.bfloat16 ? pair(value_bits(2 * i), value_bits(2 * i + kLanes)) : value_bits(i));
    }
  }
}

// What one query has gathered so far, beside its weighted values.
struct Softmax {
  Vec weights;  // their sum, by lane
  float peak;
  int first, last;  // the positions that it sees
  const int32_t* blocks;
};

// Up to kTileRows queries, and the part of one span that they read from the same blocks.
struct Sweep {
  const int32_t* blocks;
  int kv_head, span, begin, end;
  float *queries, *mixed;  // [rows][width]
  size_t width, value_width;
  Softmax* rows;
  const Word* then;  // what will probably be read next
};

using Scores = float[kSpanKeys + 16];  // the extra line keeps the rows from sharing cache sets

template <int Rows>
constexpr int kWidest = Rows * 4 <= kAccumulators ? 4 : 2;

template <Format format, int Rows>
__attribute__((noinline)) void score_keys(const PagedAttention& a, const Sweep& s, Scores* scores) {
  constexpr int kVectors = std::min(kWidest<Rows>, kBlockTokens / kLanes), kKeys = kVectors * kLanes;
  for (int at = s.begin / kKeys * kKeys; at < s.end; at += kKeys) {
    const int slot = at % kBlockTokens, block = a.block(s.blocks, at / kBlockTokens), following = at / kBlockTokens + 1;
    const Word* next = following * kBlockTokens < s.end ? keys_of(a, a.block(s.blocks, following), s.kv_head)
                                                        : values_of(a, a.block(s.blocks, s.begin / kBlockTokens), s.kv_head);
    Vec sums[Rows][kVectors] = {};
    accumulate<format>(sums, s.queries, s.width, keys_of(a, block, s.kv_head) + slot, kBlockTokens, a.key_depth,
                       {next + slot, kBlockTokens * sizeof(Word), 64});
    UNROLL for (int r = 0; r < Rows; ++r)
      UNROLL for (int v = 0; v < kVectors; ++v) store(scores[r] + at - s.span + v * kLanes, sums[r][v]);
  }
}

// Turns a row's scores into weights, in pairs of bfloat16 if asked, and scales what it has gathered to the new peak.
// A score that it does not see may be anything, such as that of a key which the block's last owner left.
template <bool paired>
INLINE void weigh(const Sweep& s, int r, float* scores, float soft_cap) {
  Softmax& row = s.rows[r];
  const int begin = (s.begin - s.span) / (2 * kLanes) * (2 * kLanes), end = round_up(s.end - s.span, 2 * kLanes);
  const int first = row.first - s.span, last = row.last - s.span;
  for (int at = begin; soft_cap && at < end; at += kLanes) store(scores + at, capped(load(scores + at), soft_cap));
  Vec top = splat(row.peak);
  for (int at = begin; at < end; at += kLanes) {
    Vec score = load(scores + at);
    if (at < first || at + kLanes > last) {
      Ints position = lane_numbers() + at;
      score = ((position >= first) & (position <= last)) ? score : splat(-INFINITY);
      store(scores + at, score);
    }
    top = max(top, score);
  }
  const float peak = lane_max(top);
  const Vec factor = exp(splat(row.peak - peak));
  Vec sum = row.weights * factor;
  for (int at = begin; at < end; at += 2 * kLanes) {
    const Vec low = exp(load(scores + at) - peak), high = exp(load(scores + at + kLanes) - peak);
    if (paired)
      store(scores + at / 2, to_bfloat16(low, high));
    else
      store(scores + at, low), store(scores + at + kLanes, high);
    sum = sum + low + high;
  }
  row.weights = sum, row.peak = peak;
  for (float *mixed = s.mixed + r * s.width, *stop = mixed + s.value_width; mixed < stop; mixed += kLanes)
    store(mixed, load(mixed) * factor);
}

// Adds `count` steps of one block's weighted values to the channels from `channel` on.
template <Format format, int Rows, int Vectors>
INLINE void mix_channels(const Sweep& s, const float* weights, int count, size_t stride, size_t channel, const Word* values,
                         const Word* next) {
  size_t word = format == Format::kColumnPairs ? channel / 2 : channel;
  Vec sums[Rows][Vectors];
  UNROLL for (int r = 0; r < Rows; ++r)
    UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = load(s.mixed + r * s.width + channel + v * kLanes);
  accumulate<format>(sums, weights, sizeof(Scores) / sizeof(float), values + word, stride, count, {next + word, stride * sizeof(Word), 64});
  UNROLL for (int r = 0; r < Rows; ++r)
    UNROLL for (int v = 0; v < Vectors; ++v) store(s.mixed + r * s.width + channel + v * kLanes, sums[r][v]);
}

template <Format format, int Rows>
__attribute__((noinline)) void mix_values(const PagedAttention& a, const Sweep& s, const Scores* scores) {
  constexpr int kTokens = format == Format::kPairDot ? 2 : 1;  // in a step
  for (int at = s.begin / kTokens * kTokens, stop; at < s.end; at = stop) {
    const int index = at / kBlockTokens;
    stop = std::min(s.end, (index + 1) * kBlockTokens);
    const Word* values = values_of(a, a.block(s.blocks, index), s.kv_head) + at % kBlockTokens * a.value_words;
    const Word* next = stop < s.end ? values_of(a, a.block(s.blocks, index + 1), s.kv_head) : s.then;
    const float* weights = scores[0] + (at - s.span) / kTokens;
    const int count = ceil_div(stop - at, kTokens), stride = kTokens * a.value_words;
    size_t channel = 0;
    for (; channel + kWidest<Rows> * kLanes <= s.value_width; channel += kWidest<Rows> * kLanes)
      mix_channels<format, Rows, kWidest<Rows>>(s, weights, count, stride, channel, values, next);
    if (channel < s.value_width) mix_channels<format, Rows, 2>(s, weights, count, stride, channel, values, next);
  }
}

template <Format keys, Format values>
INLINE void sweep(const PagedAttention& a, const Sweep& s, int rows) {
  alignas(64) Scores scores[kTileRows];
  with_rows(rows, [&](auto Rows) { score_keys<keys, Rows>(a, s, scores); });
  for (int r = 0; r < rows; ++r) weigh<values == Format::kPairDot>(s, r, scores[r], a.soft_cap);
  with_rows(rows, [&](auto Rows) { mix_values<values, Rows>(a, s, scores); });
}

// Whether two queries can share a tile over a span: they are of one sequence, or both see all of it in the same blocks.
INLINE bool share_span(const PagedAttention& a, const Softmax& one, const Softmax& other, int span) {
  if (one.blocks == other.blocks) return true;
  if (std::max(one.first, other.first) > span || std::min(one.last, other.last) < span + kSpanKeys - 1) return false;
  for (int index = span / kBlockTokens; index < (span + kSpanKeys) / kBlockTokens; ++index)
    if (a.block(one.blocks, index) != a.block(other.blocks, index)) return false;
  return true;
}

// Takes a task's queries through one span, in tiles.
INLINE void attend_span(const PagedAttention& a, Sweep all, int rows, int end) {
  const int stop = all.span + kSpanKeys;
  for (int r = 0, count; r < rows; r += count) {
    Sweep s = all;
    s.rows += r, s.queries += r * s.width, s.mixed += r * s.width, s.blocks = s.rows->blocks;
    int alike = 1;
    while (r + alike < rows && share_span(a, s.rows[0], s.rows[alike], s.span)) ++alike;
    count = ceil_div(alike, ceil_div(alike, kTileRows));
    s.begin = std::max(s.span, s.rows[0].first), s.end = std::min(stop, s.rows[count - 1].last + 1);
    if (s.begin >= s.end) continue;
    const bool goes_on = stop < end && s.rows[0].last >= stop;
    const int position = goes_on ? stop : s.rows[0].first, kv_head = goes_on ? s.kv_head : (s.kv_head + 1) % a.kv_heads;
    s.then = keys_of(a, a.block(s.blocks, position / kBlockTokens), kv_head);
    if (!a.bfloat16)
      sweep<Format::kFloat32, Format::kFloat32>(a, s, count);
    else
      sweep<kHasPairDot ? Format::kPairDot : Format::kInputPairs, kHasPairDot ? Format::kPairDot : Format::kColumnPairs>(a, s, count);
  }
}

void attend(const PagedAttention& a, const TokenPlace* places, const QueryRow* rows, AttentionTask task, float* scratch) {
  const int size = a.head_size, width = round_up(size, 2 * kLanes), values = a.value_size();
  Softmax softmax[kTaskRows];
  Sweep all{nullptr, task.kv_head, 0, 0, 0, scratch, scratch + kTaskRows * width, size_t(width), size_t(round_up(values, 2 * kLanes)), softmax};
  auto head = [&](int r) { return task.kv_head * a.queries_per_kv + rows[task.first + r].head; };
  int begin = INT32_MAX, end = 0;
  for (int r = 0; r < task.count; ++r) {
    const QueryRow row = rows[task.first + r];
    const auto [last, blocks] = places[row.token];
    softmax[r] = {Vec{}, -1e30f, a.window ? std::max(0, last + 1 - a.window) : 0, last, blocks};
    if (a.sinks) softmax[r].weights[0] = 1, softmax[r].peak = a.sinks[head(r)];
    begin = std::min(begin, softmax[r].first), end = std::max(end, last + 1);
    const float* query = head_of(a, row.token, task.kv_head, row.head);
    const float scale = a.scale * (a.scaling_period ? 1 + a.scaling_beta * log1pf(last / a.scaling_period) : 1);
    for (int i = 0; i < width; i += 2 * kLanes) {
      const Vec low = load_some(query + i, size - i) * scale, high = load_some(query + i + kLanes, size - i - kLanes) * scale;
      if (kHasPairDot && a.bfloat16)
        store(all.queries + r * width + i / 2, to_bfloat16(low, high));
      else
        store(all.queries + r * width + i, low), store(all.queries + r * width + i + kLanes, high);
    }
    std::fill_n(all.mixed + r * width, width, 0.0f);
  }
  for (all.span = begin / kSpanKeys * kSpanKeys; all.span < end; all.span += kSpanKeys) attend_span(a, all, task.count, end);
  for (int r = 0; r < task.count; ++r) {
    float* out = a.out + (size_t(rows[task.first + r].token) * a.kv_heads * a.queries_per_kv + head(r)) * values;
    const float total = lane_sum(softmax[r].weights);
    for (int i = 0; i < values; i += kLanes) store_some(out + i, values - i, load(all.mixed + r * width + i) / total);
  }
}

}  // namespace
}  // namespace nemo
