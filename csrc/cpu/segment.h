// Memory that the ranks of one host share, and the barrier that synchronizes access to it.
//
// A 4 KiB page for each rank's signals comes first. Then two sets of slots, used in alternate
// rounds so that one barrier a round is enough. In a set, each rank writes one slot for each rank.
#pragma once

#include <fcntl.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <climits>

#include "support.h"

namespace weft {

class Segment {
 public:
  // `link` is this rank, the number of ranks, the segment's file and a timeout in seconds. Each
  // rank holds a lock on its byte of the file, which the kernel drops when the rank dies.
  Segment(const Tensor& memory, at::IntArrayRef link) : base_(data<char>(memory)) {
    require(link.size() == 4 && 0 <= link[0] && link[0] < link[1]);
    rank = link[0], world_size = link[1], fd_ = link[2], timeout_ = std::chrono::seconds(link[3]);
    slot_bytes = (int64_t(memory.nbytes()) - world_size * kPage) / (2 * world_size * world_size) /
                 kPage * kPage;
    require(slot_bytes > 0);
    round_ = get_signals(rank).round;
  }

  char* get_send_buffer(int64_t slot) const { return get_slot(round_ + 1, rank, slot); }
  const char* get_recv_buffer(int64_t writer, int64_t slot) const {
    return get_slot(round_, writer, slot);
  }

  // A barrier, after which the send buffers are readable. `call_hash` identifies the collective and
  // its sizes.
  void exchange(uint64_t call_hash) {
    Signals& own_signals = get_signals(rank);
    own_signals.call_hash[++round_ % 2] = call_hash;
    own_signals.round = round_;
    if (own_signals.num_sleeping)
      syscall(SYS_futex, &own_signals.round, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
    for (int64_t peer = 0; peer < world_size; ++peer) {
      wait_for_peer(peer);
      TORCH_CHECK(get_signals(peer).call_hash[round_ % 2] == call_hash, "ranks ", rank, " and ",
                  peer, " called different collectives, or passed different sizes");
    }
  }

  int64_t rank, world_size, slot_bytes;

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr int64_t kPage = 4096;

  struct Signals {
    std::atomic<uint32_t> round, num_sleeping;
    uint64_t call_hash[2];
  };

  Signals& get_signals(int64_t owner) const {
    return *reinterpret_cast<Signals*>(base_ + owner * kPage);
  }

  char* get_slot(uint32_t round, int64_t writer, int64_t slot) const {
    return base_ + world_size * kPage +
           ((round % 2 * world_size + writer) * world_size + slot) * slot_bytes;
  }

  // Spins briefly, then yields the core to ranks that may share it, then sleeps.
  void wait_for_peer(int64_t peer) const {
    using namespace std::chrono_literals;
    Signals& peer_signals = get_signals(peer);
    const uint32_t previous_round = round_ - 1;
    if (peer_signals.round != previous_round) return;
    const auto start = Clock::now();
    while (peer_signals.round == previous_round) {
      const auto elapsed = Clock::now() - start;
      if (elapsed < 2us) continue;
      if (elapsed < 1ms) {
        sched_yield();
        continue;
      }
      // A peer may finish this round and exit, so its round is read after its lock.
      TORCH_CHECK(is_alive(peer) || peer_signals.round != previous_round, "rank ", peer,
                  " died during a collective");
      TORCH_CHECK(elapsed < timeout_, "rank ", peer, " did not join a collective within ",
                  timeout_.count(), " seconds");
      const timespec poll_interval{0, 100'000'000};
      ++peer_signals.num_sleeping;
      syscall(SYS_futex, &peer_signals.round, FUTEX_WAIT, previous_round, &poll_interval, nullptr,
              0);
      --peer_signals.num_sleeping;
    }
  }

  bool is_alive(int64_t peer) const {
    struct flock lock{};
    lock.l_type = F_WRLCK, lock.l_whence = SEEK_SET, lock.l_start = peer, lock.l_len = 1;
    return fcntl(fd_, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
  }

  char* base_;
  int fd_;
  uint32_t round_;
  std::chrono::seconds timeout_;
};

}  // namespace weft
