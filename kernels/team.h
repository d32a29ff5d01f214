// Keeps a pool's threads at hand for a run of many short launches. A token takes five a layer, and handing
// work to a waiting thread costs far less than asking the pool for one.
#pragma once

#include <atomic>
#include <exception>
#include <thread>

#include "tasks.h"

namespace stow {

// Nothing here needs the threads to run at the same time: the leader takes whatever nobody else has.
class Team {
 public:
  // Calls lead(team's pool) on one of the pool's threads, while the others wait for its launches.
  template <class F>
  static void run(const Pool& pool, F lead) {
    Team team;
    std::exception_ptr failure;
    run_tasks(pool, pool.threads, pool.threads, [&](int64_t, int64_t) {
      if (team.led_.exchange(true)) {
        team.help_until([&] { return team.finished_.load(std::memory_order_relaxed); });
        return;
      }
      led() = &team;
      try {
        lead(Pool{pool.threads, launch});
      } catch (...) {
        failure = std::current_exception();
      }
      team.finished_ = true;
    });
    if (failure) std::rethrow_exception(failure);
  }

 private:
  static Team*& led() {
    static thread_local Team* team;
    return team;
  }

  static void launch(int64_t count, Pool::Body body, void* context) {
    Team& team = *led();
    team.body_ = body;
    team.context_ = context;
    team.unfinished_.store(count - 1, std::memory_order_relaxed);
    team.unclaimed_.store(count - 1, std::memory_order_release);
    body(0, 1, context);
    team.help_until([&] { return team.unfinished_.load(std::memory_order_acquire) == 0; });
  }

  template <class F>
  void help_until(F done) {
    for (int idle = 0; !done(); ++idle) {
      int64_t index = unclaimed_.load(std::memory_order_relaxed);
      if (index > 0 && unclaimed_.compare_exchange_weak(index, index - 1, std::memory_order_acquire)) {
        body_(index, index + 1, context_);
        unfinished_.fetch_sub(1, std::memory_order_release);
        idle = 0;
      } else if (idle > kPatience) {
        std::this_thread::yield();  // whoever has the work may need this core
      } else {
#if defined(STOW_X86)
        __builtin_ia32_pause();
#endif
      }
    }
  }

  static constexpr int kPatience = 2000;
  alignas(64) std::atomic<int64_t> unclaimed_{0};
  std::atomic<int64_t> unfinished_{0};
  Pool::Body body_ = nullptr;
  void* context_ = nullptr;
  std::atomic<bool> led_{false}, finished_{false};
};

}  // namespace stow
