// Mamba-2 and gated delta layers. A state takes its tokens one by one, in prefill as in decode, so chunking changes
// no bit. The usual chunked scan would do less arithmetic, but this is small beside the layer's two projections.
#pragma once

#include <algorithm>

#include "pointwise.h"
#include "tile.h"

namespace nemo {
namespace {

constexpr int kStripVectors = 4;

INLINE Vec silu(Vec x) { return x / (1.0f + exp(-x)); }

// Scales a key or a query to this length.
void set_length(float* values, int count, float length) {
  Vec squares = {};
  for (int i = 0; i < count; i += kLanes) squares = fma(load_some(values + i, count - i), load_some(values + i, count - i), squares);
  scale(values, count, length / sqrtf(lane_sum(squares) + 1e-6f), 0);
}

// `token` counts from the row's first.
void convolve(const RecurrentLayer& r, const StateRow& row, int token) {
  float* out = r.convolved + size_t(row.first_token + token) * r.channels;
  r.conv_bias ? std::copy_n(r.conv_bias, r.channels, out) : std::fill_n(out, r.channels, 0.0f);
  for (int tap = 0; tap < r.conv_size; ++tap) {
    const int from = token + tap + 1 - r.conv_size;
    if (from < 0 && row.source < 0) continue;
    const float* x = from >= 0 ? r.input + size_t(row.first_token + from) * r.width + r.conv_at
                               : r.states + row.source * r.slot_stride + (token + tap) * r.channels;
    const float* weights = r.taps + tap * r.channels;
    for (int i = 0, left; (left = r.channels - i) > 0; i += kLanes)
      store_some(out + i, left, fma(load_some(weights + i, left), load_some(x + i, left), load_some(out + i, left)));
  }
  // Adding 0 turns -0 into 0, as a tap on the zeros before a sequence does when they come from its state.
  for (int i = 0, left; (left = r.channels - i) > 0; i += kLanes) store_some(out + i, left, silu(load_some(out + i, left) + 0.0f));
  for (int group = 0; r.is_delta && group < r.groups; ++group) {
    set_length(out + r.key_at + group * r.key_size, r.key_size, 1);
    set_length(out + r.query_at + group * r.key_size, r.key_size, 1 / sqrtf(r.key_size));
  }
}

// One token on one strip of a head's state. `columns` of the strip's are real.
template <int Vectors>
INLINE void step_strip(const RecurrentLayer& r, float* strip, const float* key, const float* query, const float* value,
                       int columns, float decay, float rate, float skip, float* out) {
  constexpr int kWidth = Vectors * kLanes;
  const int key_size = r.key_size;
  Vec values[Vectors], updates[Vectors] = {}, results[Vectors] = {};
  for (int n = 0; r.is_delta && n < key_size; ++n)
    UNROLL for (int v = 0; v < Vectors; ++v) updates[v] = fma(splat(key[n]), load(strip + n * kWidth + v * kLanes), updates[v]);
  UNROLL for (int v = 0; v < Vectors; ++v) {
    values[v] = load_some(value + v * kLanes, columns - v * kLanes);
    updates[v] = (values[v] - updates[v] * decay) * rate;
  }
  for (int n = 0; n < key_size; ++n) {
    const Vec k = splat(key[n]), q = splat(query[n]);
    UNROLL for (int v = 0; v < Vectors; ++v) {
      float* at = strip + n * kWidth + v * kLanes;
      const Vec state = fma(k, updates[v], load(at) * decay);
      store(at, state), results[v] = fma(q, state, results[v]);
    }
  }
  UNROLL for (int v = 0; v < Vectors; ++v) store_some(out + v * kLanes, columns - v * kLanes, fma(values[v], splat(skip), results[v]));
}

// A strip stays in the first-level cache while all of the row's tokens pass.
void scan(const RecurrentLayer& r, const StateRow& row, int head) {
  const int shared = head / (r.heads / r.groups) * r.key_size;
  const float growth = -expf(r.a_log[head]), skip = r.skip ? r.skip[head] : 0;
  for (int column = 0; column < r.head_size; column += kStripVectors * kLanes) {
    const int columns = r.head_size - column, vectors = std::min<int>(kStripVectors, ceil_div(columns, kLanes));
    const size_t size = size_t(r.key_size) * vectors * kLanes;
    auto strip = [&](int slot) { return r.states + slot * r.slot_stride + r.history_floats + head * r.head_floats + column * r.key_size; };
    if (row.source < 0) std::fill_n(strip(row.target), size, 0.0f);
    else if (row.source != row.target) std::copy_n(strip(row.source), size, strip(row.target));
    for (int n = 0; n < row.tokens; ++n) {
      const size_t token = row.first_token + n;
      const float *x = r.input + token * r.width + head, *convolved = r.convolved + token * r.channels;
      const float raw = x[r.dt_at] + r.dt_bias[head], dt = raw > 20 ? raw : log1pf(expf(raw));
      const float decay = exp(splat(growth * dt))[0], rate = r.is_delta ? 1 / (1 + expf(-x[r.beta_at])) : dt;
      const int first = head * r.head_size + column;
      with_rows<kStripVectors>(vectors, [&](auto Vectors) {
        step_strip<Vectors>(r, strip(row.target), convolved + r.key_at + shared, convolved + r.query_at + shared,
                            convolved + r.value_at + first, columns, decay, rate, skip, r.out + token * r.heads * r.head_size + first);
      });
      if (row.snapshot >= 0 && n + 1 == row.cut) std::copy_n(strip(row.target), size, strip(row.snapshot));
    }
  }
}

void gated_norm(const RecurrentLayer& r, int token) {
  const int count = r.heads * r.head_size, span = r.is_delta ? r.head_size : count / r.groups;
  float* out = r.out + size_t(token) * count;
  auto apply_gate = [&, gates = r.input + size_t(token) * r.width + r.gate_at] {
    for (int i = 0, left; (left = count - i) > 0; i += kLanes) store_some(out + i, left, load_some(out + i, left) * silu(load_some(gates + i, left)));
  };
  if (!r.is_delta) apply_gate();
  for (int at = 0; at < count; at += span) normalize({r.norm + (r.is_delta ? 0 : at), nullptr, r.epsilon, false}, out + at, span, out + at);
  if (r.is_delta) apply_gate();
}

}  // namespace
}  // namespace nemo
