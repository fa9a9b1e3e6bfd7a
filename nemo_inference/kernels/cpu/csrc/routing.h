// A router's choice of experts for one token. `Route` in kernels/ops.py says what it computes.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

namespace nemo {

struct Router {
  int top_k;
  bool sigmoid, normalize;
  float scale;
  int groups, top_groups;
  int first_local, num_local;
  const float *selection_bias, *expert_scales;  // or null
};

// The lowest index of the largest merit that is not NaN. It becomes NaN, and so is not taken again.
inline int take_best(float* merits, int count) {
  int best = 0;
  for (int i = 1; i < count; ++i)
    if (merits[i] > merits[best] || merits[best] != merits[best]) best = i;
  merits[best] = NAN;
  return best;
}

// `scratch` has 4 * count floats.
inline void route(const Router& router, const float* logits, int count, float* out, float* scratch) {
  float *scores = scratch, *merits = scores + count, *sums = merits + count, *pair = sums + count;
  const float peak = *std::max_element(logits, logits + count);
  for (int i = 0; i < count; ++i) {
    scores[i] = router.sigmoid ? 1 / (1 + expf(-logits[i])) : expf(logits[i] - peak);
    merits[i] = !router.sigmoid ? logits[i] : router.selection_bias ? scores[i] + router.selection_bias[i] : scores[i];
    if (merits[i] != merits[i]) merits[i] = -INFINITY;  // the weights still carry the NaN
  }
  if (const int size = count / router.groups; router.groups > 1) {
    for (int group = 0; group < router.groups; ++group) {
      std::partial_sort_copy(merits + group * size, merits + (group + 1) * size, pair, pair + 2, std::greater<>());
      sums[group] = pair[0] + pair[1];
    }
    for (int n = 0; n < router.top_groups; ++n) take_best(sums, router.groups);
    for (int group = 0; group < router.groups; ++group)
      if (sums[group] == sums[group]) std::fill_n(merits + group * size, size, NAN);
  }
  float *numbers = out, *weights = out + router.top_k;
  for (int slot = 0; slot < router.top_k; ++slot) {
    const int expert = take_best(merits, count);
    numbers[slot] = expert, weights[slot] = scores[expert];
  }
  const float total = router.normalize ? std::accumulate(weights, weights + router.top_k, 0.0f) + 1e-20f
                      : router.sigmoid ? 1
                                       : std::accumulate(scores, scores + count, 0.0f);
  for (int slot = 0; slot < router.top_k; ++slot) {
    const int expert = numbers[slot], local = expert - router.first_local;
    weights[slot] = weights[slot] / total * router.scale * (router.expert_scales ? router.expert_scales[expert] : 1);
    numbers[slot] = local >= 0 && local < router.num_local ? local : -1;
  }
}

}  // namespace nemo
