// A work-stealing parallel loop. Each thread starts on its own range of the items, so that it reads
// memory sequentially, and then steals from the ends of the other ranges.
//
// The threads are normally OpenMP's, which PyTorch and Inductor use too. A decode step is hundreds
// of loops of a few microseconds, and there OpenMP's barrier is costly, especially if the API
// server has preempted one thread. Such steps run on ThreadPool: the caller does not wait for a
// worker that holds no chunk, and an idle worker yields its core.
#pragma once

#include <ATen/Parallel.h>
#include <c10/util/FunctionRef.h>
#include <sched.h>

#include <atomic>
#include <chrono>
#include <exception>
#include <memory>
#include <thread>
#include <vector>

#include "simd.h"

namespace weft {

using RangeBody = c10::function_ref<void(int64_t, int64_t)>;

// The core that a loop's caller runs on. A scheduler that packs threads tightly, as virtual
// machines' may, can leave a second thread of the loop there while another core idles.
class CallerCpu {
 public:
#ifdef __linux__
  void record() { cpu_.store(sched_getcpu(), std::memory_order_relaxed); }

  void migrate_away() const {
    const int cpu = cpu_.load(std::memory_order_relaxed);
    if (cpu < 0 || sched_getcpu() != cpu) return;
    thread_local const cpu_set_t allowed = [] {
      cpu_set_t set{};
      sched_getaffinity(0, sizeof(set), &set);
      return set;
    }();
    cpu_set_t others = allowed;
    CPU_CLR(cpu, &others);
    if (CPU_COUNT(&others)) sched_setaffinity(0, sizeof(others), &others);
  }
#else
  void record() {}
  void migrate_away() const {}
#endif

 private:
  std::atomic<int> cpu_ = -1;
};

class WorkStealingLoop {
 public:
  explicit WorkStealingLoop(int64_t num_threads) : ranges_(num_threads) {}

  int64_t num_threads() const { return ranges_.size(); }

  void start(int64_t count, int64_t chunk_size, const RangeBody& body) {
    // Ranges count chunks, so they fit in 32 bits.
    const int64_t num_chunks = ceil_div(count, chunk_size);
    caller_cpu_.record();
    body_ = &body, count_ = count, chunk_size_ = chunk_size;
    num_pending_.store(num_chunks, std::memory_order_relaxed);
    for (int64_t t = 0; t < num_threads(); ++t) {
      const ChunkRange range{uint32_t(num_chunks * t / num_threads()),
                             uint32_t(num_chunks * (t + 1) / num_threads())};
      ranges_[t].remaining.store(range, std::memory_order_release);
    }
  }

  // Safe at any time: the loop does not end while a thread holds one of its chunks.
  void process_chunks(int64_t thread) {
    if (thread) caller_cpu_.migrate_away();
    int64_t num_done = 0;
    for (int64_t n = 0; n < num_threads(); ++n) {
      auto& remaining = ranges_[(thread + n) % num_threads()].remaining;
      for (ChunkRange range = remaining; range.begin < range.end;) {
        const ChunkRange rest =
            n ? ChunkRange{range.begin, range.end - 1} : ChunkRange{range.begin + 1, range.end};
        if (!remaining.compare_exchange_weak(range, rest)) continue;
        const int64_t first = (n ? rest.end : range.begin) * chunk_size_;
        try {
          (*body_)(first, std::min(first + chunk_size_, count_));
        } catch (...) {
          if (!failed_.exchange(true)) error_ = std::current_exception();
        }
        ++num_done, range = rest;
      }
    }
    if (num_done) num_pending_ -= num_done;
  }

  void wait() {
    for (int spins = 0; num_pending_; ++spins) {
      if (spins > 1 << 14) std::this_thread::yield();
    }
    if (failed_ && failed_.exchange(false)) std::rethrow_exception(error_);
  }

 private:
  struct alignas(8) ChunkRange {
    uint32_t begin, end;
  };
  struct alignas(kCacheLine) Slot {
    std::atomic<ChunkRange> remaining;
  };

  std::vector<Slot> ranges_;
  CallerCpu caller_cpu_;
  const RangeBody* body_;
  int64_t count_, chunk_size_;
  std::atomic<bool> failed_ = false;
  std::exception_ptr error_;
  alignas(kCacheLine) std::atomic<int64_t> num_pending_ = 0;
};

// Its threads share its ownership, and exit after `stop`.
class ThreadPool {
 public:
  // The pool that runs the calling thread's loops, or null.
  static inline thread_local ThreadPool* active = nullptr;

  explicit ThreadPool(int64_t num_threads) : loop_(num_threads) {}

  static std::shared_ptr<ThreadPool> start(int64_t num_threads) {
    auto pool = std::make_shared<ThreadPool>(num_threads);
    for (int64_t t = 1; t < num_threads; ++t)
      std::thread([pool, t] { pool->run_worker(t); }).detach();
    return pool;
  }

  // Does not join: a forked child inherits the pool without its threads.
  void stop() {
    stopped_ = true;
    ++generation_;
    generation_.notify_all();
  }

  int64_t num_threads() const { return loop_.num_threads(); }

  void run(int64_t count, int64_t chunk_size, const RangeBody& body) {
    loop_.start(count, chunk_size, body);
    ++generation_;
    if (num_sleeping_) generation_.notify_all();
    loop_.process_chunks(0);
    loop_.wait();
  }

 private:
  void run_worker(int64_t thread) {
    using Clock = std::chrono::steady_clock;
    constexpr auto kSpinTimeout = std::chrono::milliseconds(3);
    for (uint32_t last_generation = 0; !stopped_;
         last_generation = generation_, loop_.process_chunks(thread)) {
      for (const auto start = Clock::now(); generation_ == last_generation;) {
        if (Clock::now() - start < kSpinTimeout) {
          std::this_thread::yield();
        } else {
          ++num_sleeping_;
          generation_.wait(last_generation);
          --num_sleeping_;
        }
      }
    }
  }

  WorkStealingLoop loop_;
  alignas(kCacheLine) std::atomic<uint32_t> generation_ = 0;
  std::atomic<int32_t> num_sleeping_ = 0;
  std::atomic<bool> stopped_ = false;
};

inline int64_t get_num_threads() {
  return ThreadPool::active ? ThreadPool::active->num_threads() : at::get_num_threads();
}

// Calls body(begin, end) over [0, count), whose items take about `cost` elements' work each.
inline void parallel_for(int64_t count, int64_t cost, RangeBody body) {
  constexpr int64_t kMinWorkPerChunk = 16384, kChunksPerThread = 32;
  const int64_t num_threads =
      count > 1 && count * cost >= 2 * kMinWorkPerChunk ? get_num_threads() : 1;
  if (num_threads == 1) return body(0, count);
  const int64_t chunk_size =
      std::max(ceil_div(kMinWorkPerChunk, cost), count / (num_threads * kChunksPerThread));
  if (ThreadPool::active) return ThreadPool::active->run(count, chunk_size, body);
  WorkStealingLoop loop(std::min(num_threads, ceil_div(count, chunk_size)));
  loop.start(count, chunk_size, body);
  at::parallel_for(0, loop.num_threads(), 1,
                   [&](int64_t thread, int64_t) { loop.process_chunks(thread); });
  loop.wait();
}

}  // namespace weft
