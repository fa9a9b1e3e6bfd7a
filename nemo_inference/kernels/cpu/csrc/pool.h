// A pool of threads for jobs that last tens of microseconds, on cores that HTTP threads also want.
//
// Each thread starts on its own run of tasks, so that it streams through memory, and then takes
// from the others' runs. A job waits only for threads that joined it: one that the system has put
// aside holds nothing up, as it would at a barrier.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

namespace nemo {

class Pool {
 public:
  explicit Pool(int threads) : runs_(threads) {
    try {
      for (int thread = 1; thread < threads; ++thread) workers_.emplace_back([this, thread] { serve(thread); });
    } catch (...) {
      stop();
      throw;
    }
  }
  ~Pool() { stop(); }

  int threads() const { return runs_.size(); }

  // Calls task(index, thread) for every index below `count`, `grain` at a time. Tasks do not throw.
  template <class Task>
  void run(int count, int grain, const Task& task) {
    auto several = [&](int index, int thread) {
      for (int i = index * grain; i < count && i < (index + 1) * grain; ++i) task(i, thread);
    };
    if (count <= grain) return several(0, 0);
    context_ = &several;
    call_ = [](void* context, int index, int thread) { (*static_cast<decltype(several)*>(context))(index, thread); };
    share((count + grain - 1) / grain);
  }

 private:
  struct alignas(64) Run {
    std::atomic<int> next{0};
    int end = 0;
  };

  static constexpr int kSpins = 256;
  static constexpr std::chrono::microseconds kPatience{1000};  // outlasts the Python between two steps

  static void relax(int attempt) {
    if (attempt >= kSpins) return std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }

  void share(int64_t count) {
    for (int thread = 0; thread < threads(); ++thread) {
      runs_[thread].next.store(count * thread / threads(), std::memory_order_relaxed);
      runs_[thread].end = count * (thread + 1) / threads();
    }
    ++phase_;
    if (sleepers_ > 0) wake();
    work(0);
    ++phase_;
    for (int attempt = 0; joined_ > 0; ++attempt) relax(attempt);
  }

  void work(int thread) {
    for (int turn = 0; turn < threads(); ++turn) {
      Run& run = runs_[(thread + turn) % threads()];
      while (run.next.load(std::memory_order_relaxed) < run.end) {
        int index = run.next.fetch_add(1, std::memory_order_relaxed);
        if (index < run.end) call_(context_, index, thread);
      }
    }
  }

  void serve(int thread) {
    for (uint64_t done = 0; await_job(done);) {
      ++joined_;
      uint64_t phase = phase_;  // read after joining: a job that is open now stays until we leave
      if (phase % 2) work(thread), done = phase;
      --joined_;
    }
  }

  // Returns false when the pool stops.
  bool await_job(uint64_t done) {
    auto called = [&] {
      uint64_t phase = phase_;
      return stopping_ || (phase % 2 && phase != done);
    };
    auto give_up = std::chrono::steady_clock::now() + kPatience;
    for (int attempt = 0; !called(); ++attempt) {
      relax(attempt);
      if (attempt < kSpins || std::chrono::steady_clock::now() < give_up) continue;
      std::unique_lock lock(mutex_);
      ++sleepers_;
      if (!called()) alarm_.wait(lock);
      --sleepers_;
      attempt = 0, give_up = std::chrono::steady_clock::now() + kPatience;
    }
    return !stopping_;
  }

  void wake() {
    { std::lock_guard lock(mutex_); }
    alarm_.notify_all();
  }

  void stop() {
    stopping_ = true;
    wake();
    for (auto& worker : workers_) worker.join();
  }

  std::vector<Run> runs_;
  std::vector<std::thread> workers_;
  void (*call_)(void*, int, int) = nullptr;
  void* context_ = nullptr;
  alignas(64) std::atomic<uint64_t> phase_{0};  // odd while a job is open
  std::atomic<bool> stopping_{false};
  std::atomic<int> sleepers_{0};
  alignas(64) std::atomic<int> joined_{0};
  std::mutex mutex_;
  std::condition_variable alarm_;
};

}  // namespace nemo
