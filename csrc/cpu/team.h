// The threads of one call.
//
// The caller leads: it runs the call's code, and hands out tasks with `for_each`. The others spin
// for tasks until the call ends, so a hand-over costs about a microsecond and even one short query
// is worth sharing.
//
// Each thread starts on its own run of consecutive tasks. So it meets the same weights in every
// call, which then need to be in its caches alone. When it is done it takes tasks from the far end
// of the others' runs, so no one waits for a thread that is slow or starts late.
//
// The threads are borrowed from torch's OpenMP runtime where possible. Those keep spinning for a
// while after each of torch's ops, and would take the cores from any threads of ours. Otherwise
// threads are started for the call. Either way none is ours between calls, so an idle model uses no
// CPU, and there is no state for a second caller to trip over.
#pragma once

#include <atomic>
#include <functional>
#include <optional>
#include <vector>

#include "kernels.h"

namespace fastformer {

struct Threads {
  int count;
  // GOMP_parallel, which the OpenMP runtimes of GCC, LLVM and Intel all export; or null.
  void (*openmp)(void (*body)(void*), void* argument, unsigned threads, unsigned flags);
};

class Team {
 public:
  // Runs `lead` on the calling thread. It may throw.
  static void run(Threads threads, const std::function<void(Team&)>& lead);

  // Runs `task(index, thread)` for each index below `count`, and waits for all. `thread` is below
  // the number of threads. A task must not throw, and `count` must fit 31 bits.
  template <typename Task>
  void for_each(Index count, const Task& task) {
    share({count, &task, [](const void* task, Index index, int thread) {
             (*static_cast<const Task*>(task))(index, thread);
           }});
  }

 private:
  struct Job {
    Index count;
    const void* task;
    void (*call)(const void* task, Index index, int thread);
  };

  struct alignas(8) Unclaimed {
    int32_t begin, end;
  };

  // One thread's tasks. Moving a cache line between cores is slow, so each has a line to itself.
  // The job changes only while no task is unfinished, and is read only after claiming a task.
  struct alignas(64) Queue {
    std::atomic<Unclaimed> unclaimed{};
    Job job{};

    std::optional<Index> claim(bool from_the_front);
  };

  explicit Team(int threads) : queues_(threads) {}

  void share(const Job& job);
  void work(int thread);
  void follow();

  std::vector<Queue> queues_;
  std::atomic<bool> dismissed_{false};
  std::atomic<int> followers_{0};
  alignas(64) std::atomic<Index> unfinished_{0};
};

}  // namespace fastformer
