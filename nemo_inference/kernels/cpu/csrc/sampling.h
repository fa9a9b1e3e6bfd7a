// Log-softmax and sampling over one row of logits, with no sort of the vocabulary.
#pragma once

#include <algorithm>
#include <cfloat>

#include "simd.h"

namespace nemo {
namespace {

// The sum of term(i) for the vectors of one chunk. Chunks are added in double precision, so that a
// long tail of tiny probabilities is not lost beside a large one.
template <class Term>
INLINE float chunk_sum(int begin, Term term) {
  Vec sums[4] = {};
  for (int i = begin; i < begin + kSumChunk; i += 4 * kLanes)
    UNROLL for (int j = 0; j < 4; ++j) sums[j] += term(i + j * kLanes);
  return lane_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

template <class Term>
INLINE double total(int count, Term term) {
  double sum = 0;
  for (int begin = 0; begin < count; begin += kSumChunk) sum += chunk_sum(begin, term);
  return sum;
}

void log_softmax(const float* logits, int count, float* out) {
  auto logit = [&](int i) { return load_some(logits + i, count - i, -INFINITY); };
  Vec top = splat(-INFINITY);
  for (int i = 0; i < count; i += kLanes) top = max(top, logit(i));
  float peak = lane_max(top), log_sum = log(total(count, [&](int i) { return exp(logit(i) - peak); }));
  for (int i = 0; i < count; i += kLanes) store_some(out + i, count - i, logit(i) - peak - log_sum);
}

struct Candidate {
  float logit, mass;
};

// A row of logits, filled to whole chunks with -infinity.
struct Logits {
  const float* values;
  int count;
  float lowest, peak;  // of the finite ones
  Candidate* candidates;
};

// The largest logit such that the mass at or above it exceeds `target`. Halving the range leaves
// few enough candidates to sort.
template <class Mass>
float cutoff(const Logits& logits, double target, Mass mass) {
  float low = logits.lowest, high = nextafterf(logits.peak, INFINITY);
  double above = 0;  // the mass at or above `high`
  for (int round = 0; round < 8; ++round) {
    float middle = low / 2 + high / 2;
    double sum = total(logits.count, [&](int i) { return keep(load(logits.values + i) >= middle, mass(i)); });
    if (sum > target)
      low = middle;
    else
      high = middle, above = sum;
  }
  Candidate *begin = logits.candidates, *end = begin;
  for (int i = 0; i < logits.count; i += kLanes) {
    Vec logit = load(logits.values + i);
    Ints inside = (logit >= low) & (logit < high);
    if (!any(inside)) continue;
    Vec masses = mass(i);
    for (int lane = 0; lane < kLanes; ++lane)
      if (inside[lane]) *end++ = {logit[lane], masses[lane]};
  }
  std::sort(begin, end, [](Candidate a, Candidate b) { return a.logit > b.logit; });
  for (Candidate* c = begin; c < end; ++c)
    if ((above += c->mass) > target) return c->logit;
  return low;
}

// The id at `uniform` of the way through the weights of logits at or above `floor`, in id order.
int pick(const Logits& logits, const float* weights, float floor, double uniform) {
  auto kept = [&](int i) { return keep(load(logits.values + i) >= floor, load(weights + i)); };
  const double target = uniform * total(logits.count, kept);
  double passed = 0;
  int chosen = -1;
  for (int begin = 0; begin < logits.count; begin += kSumChunk) {
    float sum = chunk_sum(begin, kept);
    if (passed + sum <= target) {
      passed += sum;
      continue;
    }
    for (int i = begin; i < begin + kSumChunk && passed <= target; ++i)
      if (logits.values[i] >= floor && weights[i] > 0) chosen = i, passed += weights[i];
    break;
  }
  return chosen;
}

// Returns -1 if the logits are no distribution: one is NaN or +infinity, or none is finite.
int sample(const float* row, int count, const DrawSettings& draw, float* scratch) {
  const int padded = round_up(count, kSumChunk);
  float *values = scratch, *weights = scratch + padded;
  Vec top = splat(-INFINITY), bottom = splat(INFINITY);
  Ints broken = {};
  for (int i = 0; i < padded; i += kLanes) {
    Vec logit = load_some(row + i, count - i, -INFINITY);
    store(values + i, logit);
    broken |= logit != logit;
    top = max(top, logit), bottom = min(bottom, logit > -INFINITY ? logit : splat(INFINITY));
  }
  const float peak = lane_max(top);
  if (any(broken) || !(fabsf(peak) <= FLT_MAX)) return -1;
  if (draw.temperature == 0) {
    int i = 0;
    while (!any(load(values + i) == peak)) i += kLanes;
    while (values[i] != peak) ++i;
    return i;
  }

  Logits logits{values, padded, -lane_max(-bottom), peak, reinterpret_cast<Candidate*>(weights + padded)};
  float floor = logits.lowest;
  if (draw.top_k > 0 && draw.top_k < count) floor = cutoff(logits, draw.top_k - 0.5, [](int) { return splat(1); });
  const float coldness = std::clamp(1 / draw.temperature, 1e-30, 1e30);
  double sum = total(padded, [&](int i) {
    Vec logit = load(values + i), weight = keep(logit >= floor, exp((logit - peak) * coldness));
    store(weights + i, weight);
    return weight;
  });
  if (draw.top_p < 1) {
    logits.lowest = floor;
    floor = cutoff(logits, draw.top_p * sum, [&](int i) { return load(weights + i); });
  }
  if (draw.min_p > 0) floor = std::max<double>(floor, peak + log(draw.min_p) / coldness);
  return pick(logits, weights, floor, draw.uniform);
}

}  // namespace
}  // namespace nemo
