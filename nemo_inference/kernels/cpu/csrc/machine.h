// The kernels that Python calls: a path's pieces, spread over the threads. One caller at a time.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <new>
#include <numeric>
#include <vector>

#include "path.h"
#include "pool.h"

namespace nemo {

// Memory for values that live within one call. It grows to the largest step seen.
class Scratch {
 public:
  float* reserve(size_t count) {
    if (count > capacity_) {
      size_t capacity = round_up(count + count / 4, 1024);
      auto* memory = static_cast<float*>(std::aligned_alloc(64, capacity * sizeof(float)));
      if (!memory) throw std::bad_alloc();
      memory_.reset(memory), capacity_ = capacity;
    }
    return memory_.get();
  }

 private:
  std::unique_ptr<float, void (*)(void*)> memory_{nullptr, std::free};
  size_t capacity_ = 0;
};

// What all layers' attention shares in one step.
struct Plan {
  Attention attention;  // for the first layer, without its norms and buffers
  int layers;
  int longest = 0;
  std::vector<Place> places;
  std::vector<QueryTile> tiles;
  std::vector<float> turns;
};

// The weights around attention or the activation, and whether the result is added to the stream.
struct Branch {
  Norm norm;
  Matrix first, second;
  bool add;
};

class Machine {
 public:
  Machine(const Path& path, int threads) : path(path), pool_(threads) {}

  const Path& path;

  void linear(const Matrix& matrix, const Norm& norm, const float* x, int rows, float* y, bool add) {
    if (rows == 0) return;
    // An odd number of cache lines, so that the rows of a tile never share a cache set.
    size_t stride = prepared_floats(matrix.inputs) + 16;
    float* prepared = prepared_.reserve(rows * stride);
    pool_.run(rows, kRowGrain, [&](int row, int) {
      path.prepare(matrix, norm, x + size_t(row) * matrix.inputs, prepared + row * stride);
    });
    // A band of rows stays in the second-level cache while the panels pass.
    int band = std::max<int>(kFewestBandRows, kBandBytes / (stride * sizeof(float)));
    int bands = ceil_div(rows, band);
    band = round_up(ceil_div(rows, bands), kTileRows), bands = ceil_div(rows, band);
    Product product{matrix, prepared, stride, y, add};
    pool_.run(bands * matrix.panels, 1, [&](int index, int) {
      int first = index / matrix.panels * band;
      path.multiply(product, index % matrix.panels, first, std::min(band, rows - first));
    });
  }

  void mlp(const Branch& branch, float* hidden, int rows) {
    float* inner = inner_.reserve(size_t(rows) * branch.first.outputs);
    linear(branch.first, branch.norm, hidden, rows, inner, false);
    linear(branch.second, {}, inner, rows, hidden, branch.add);
  }

  void attention(const Branch& branch, Attention a, const Plan& plan, float* hidden) {
    int rows = plan.places.size();
    a.qkv = inner_.reserve(size_t(rows) * branch.first.outputs);
    a.out = mixed_.reserve(size_t(rows) * branch.second.inputs);
    size_t each = round_up(attend_scratch(a.head_size, plan.longest), 16);
    float* scratch = per_thread_.reserve(each * pool_.threads());
    linear(branch.first, branch.norm, hidden, rows, a.qkv, false);
    pool_.run(rows, kRowGrain, [&](int token, int) { path.cache_token(a, token, plan.places[token]); });
    pool_.run(plan.tiles.size(), 1, [&](int index, int thread) {
      path.attend(a, plan.places.data(), plan.tiles[index], scratch + thread * each);
    });
    linear(branch.second, {}, a.out, rows, hidden, branch.add);
  }

  // One head over tokens that all see each other, as in a vision tower. `a` needs no cache.
  void attend_all(Attention a, int rows) {
    std::vector<int32_t> blocks(ceil_div(rows, kBlockTokens));
    std::iota(blocks.begin(), blocks.end(), 0);
    a.block_stride = kBlockTokens * (a.key_depth + a.value_words);
    a.cache = reinterpret_cast<Word*>(inner_.reserve(blocks.size() * a.block_stride));
    size_t each = round_up(attend_scratch(a.head_size, rows), 16);
    float* scratch = per_thread_.reserve(each * pool_.threads());
    pool_.run(rows, kRowGrain, [&](int token, int) { path.cache_token(a, token, {token, blocks.data()}); });
    std::vector<Place> at_the_end(rows, {rows - 1, blocks.data()});
    pool_.run(ceil_div(rows, kTileRows), 1, [&](int tile, int thread) {
      int first = tile * kTileRows;
      path.attend(a, at_the_end.data(), {0, first, std::min(kTileRows, rows - first)}, scratch + thread * each);
    });
  }

  void log_softmax(const float* logits, int rows, int count, float* out) {
    pool_.run(rows, 1, [&](size_t row, int) { path.log_softmax(logits + row * count, count, out + row * count); });
  }

  void sample(const float* logits, int rows, int count, const Draw* draws, int* tokens) {
    size_t each = sample_scratch(count);
    float* scratch = per_thread_.reserve(each * pool_.threads());
    pool_.run(rows, 1, [&](size_t row, int thread) {
      tokens[row] = path.sample(logits + row * count, count, draws[row], scratch + thread * each);
    });
  }

  // Bytes per second that the threads read from `words`.
  double bandwidth(const Word* words, size_t count) {
    constexpr size_t kPiece = 1 << 15;
    return best_rate([&] {
      pool_.run(count / kPiece, 1, [&](int index, int) { path.read_through(words + index * kPiece, kPiece); });
      return count / kPiece * kPiece * sizeof(Word);
    });
  }

  // Multiply-adds per second.
  double peak(Storage storage) {
    return best_rate([&] {
      std::atomic<int64_t> done{0};
      pool_.run(64 * pool_.threads(), 1, [&](int, int) { done += path.keep_multiplying(storage, 20'000); });
      return done.load();
    });
  }

 private:
  template <class Work>
  static double best_rate(Work work) {
    double best = 0;
    for (int round = 0; round < 10; ++round) {
      auto start = std::chrono::steady_clock::now();
      double amount = work();
      best = std::max(best, amount / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
    return best;
  }

  static constexpr int kRowGrain = 4;
  static constexpr int kFewestBandRows = 48;
  static constexpr size_t kBandBytes = 256 << 10;

  Pool pool_;
  Scratch prepared_, inner_, mixed_, per_thread_;
};

}  // namespace nemo
