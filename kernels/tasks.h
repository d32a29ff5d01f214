// Sharing work among the pool's threads.
#pragma once

#include <algorithm>
#include <atomic>

#include "kernels.h"

namespace stow {

// Calls f(task, worker) for each task in [0, tasks), on `workers` threads. Each takes the next free task,
// so a slow or interrupted core delays nobody.
template <class F>
void run_tasks(const Pool& pool, int64_t workers, int64_t tasks, F f) {
  workers = std::min(workers, tasks);
  if (workers <= 1) {
    for (int64_t task = 0; task < tasks; ++task) f(task, 0);
    return;
  }
  std::atomic<int64_t> next{workers};
  auto work = [&](int64_t worker) {
    for (int64_t task = worker; task < tasks; task = next.fetch_add(1, std::memory_order_relaxed)) {
      f(task, worker);
      if (tasks == workers) break;  // nothing is left, so leave the shared counter alone
    }
  };
  const Pool::Body body = [](int64_t begin, int64_t end, void* context) {
    for (int64_t worker = begin; worker < end; ++worker) (*static_cast<decltype(work)*>(context))(worker);
  };
  pool.run(workers, body, &work);
}

// The same for many small items, which the workers take in runs.
template <class F>
void run_each(const Pool& pool, int64_t workers, int64_t items, F f) {
  const int64_t run = std::clamp<int64_t>(items / workers, 1, 8);
  run_tasks(pool, workers, (items + run - 1) / run, [&](int64_t task, int64_t worker) {
    for (int64_t item = task * run; item < std::min(items, (task + 1) * run); ++item) f(item, worker);
  });
}

// As many threads as get at least `least` of the work each: waking one takes about a microsecond.
inline int64_t workers_for(const Pool& pool, double work, double least) {
  return int64_t(std::max(1.0, std::min(work / least, double(pool.threads))));
}

}  // namespace stow
