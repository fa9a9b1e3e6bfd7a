// Norms and activations, which the other kernels apply on their way in and out.
#pragma once

#include "simd.h"

namespace nemo {
namespace {

// `out` may be `row`.
void normalize(const NormWeights& norm, const float* row, int count, float* out) {
  float mean = 0;
  if (norm.centered) {
    Vec sum = {};
    for (int i = 0; i < count; i += kLanes) sum += load_some(row + i, count - i);
    mean = lane_sum(sum) / count;
  }
  Vec squares = {};
  for (int i = 0; i < count; i += kLanes) {
    Vec x = load_some(row + i, count - i, mean) - mean;
    squares = fma(x, x, squares);
  }
  float factor = 1 / sqrtf(lane_sum(squares) / count + norm.epsilon);
  for (int i = 0; i < count; i += kLanes) {
    Vec x = (load_some(row + i, count - i) - mean) * factor * load_some(norm.scale + i, count - i);
    store_some(out + i, count - i, norm.bias ? x + load_some(norm.bias + i, count - i) : x);
  }
}

// cap * tanh(x / cap)
INLINE Vec capped(Vec x, float cap) { return cap - 2 * cap / (exp(x * (2 / cap)) + 1.0f); }

void scale(float* row, int count, float factor, float soft_cap) {
  for (int i = 0; i < count; i += kLanes) {
    Vec x = load_some(row + i, count - i) * factor;
    store_some(row + i, count - i, soft_cap ? capped(x, soft_cap) : x);
  }
}

void add_scaled(const float* row, int count, float factor, float* sums) {
  for (int i = 0; i < count; i += kLanes)
    store_some(sums + i, count - i, fma(load_some(row + i, count - i), splat(factor), load_some(sums + i, count - i)));
}

void gate(const float* gates, int count, float* row) {
  for (int i = 0; i < count; i += kLanes)
    store_some(row + i, count - i, load_some(row + i, count - i) / (1.0f + exp(-load_some(gates + i, count - i))));
}

// The normal distribution function, by Abramowitz and Stegun's 7.1.26: within 1e-7.
INLINE Vec normal_cdf(Vec x) {
  Vec z = max(x, -x) * 0.70710678f, t = 1.0f / fma(z, splat(0.3275911f), splat(1));
  Vec series = splat(1.061405429f);
  constexpr float terms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  UNROLL for (float term : terms) series = fma(series, t, splat(term));
  Vec tail = 0.5f * series * t * exp(-z * z);
  return x < 0.0f ? tail : 1.0f - tail;
}

INLINE void activate(Activation activation, Vec* values, int count, int stride) {
  auto each = [&](auto function) {
    for (int i = 0; i < count; ++i) values[i * stride] = function(values[i * stride]);
  };
  switch (activation) {
    case Activation::kGelu: return each([](Vec x) { return x * normal_cdf(x); });
    case Activation::kGeluTanh:
      return each([](Vec x) { return x / (1.0f + exp(-1.59576912f * fma(x * x * 0.044715f, x, x))); });
    case Activation::kGeluSigmoid: return each([](Vec x) { return x / (1.0f + exp(-1.702f * x)); });
    case Activation::kRelu: return each([](Vec x) { return max(Vec{}, x); });
    case Activation::kSquaredRelu: return each([](Vec x) { return max(Vec{}, x) * x; });
    case Activation::kSilu: return each([](Vec x) { return x / (1.0f + exp(-x)); });
    case Activation::kSwigluOai:
      return each([](Vec x) { return min(splat(7), x) / (1.0f + exp(-1.702f * min(splat(7), x))); });
    case Activation::kNone: return;
  }
}

}  // namespace
}  // namespace nemo
