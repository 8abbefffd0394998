// The threads of one call.
//
// The caller leads: it runs the call's code, and hands out tasks with `for_each`. The others spin
// for tasks until the call ends, so a hand-over costs well under a microsecond and even one short
// query is worth sharing. Tasks are claimed and not assigned, so no one waits for a thread that
// starts late.
//
// The threads are borrowed from torch's OpenMP runtime where possible. Those keep spinning for a
// while after each of torch's ops, and would take the cores from any threads of ours. Otherwise
// threads are started for the call. Either way none is ours between calls, so an idle model uses no
// CPU, and there is no state for a second caller to trip over.
#pragma once

#include <atomic>
#include <functional>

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
  // the number of threads. A task must not throw.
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

  void share(const Job& job);
  bool run_one_task(int thread);
  void follow();

  // The job changes only while no task is unfinished, and is read only after claiming a task.
  alignas(64) Job job_{};
  std::atomic<Index> unclaimed_{0};
  std::atomic<bool> dismissed_{false};
  std::atomic<int> followers_{0};
  alignas(64) std::atomic<Index> unfinished_{0};
};

}  // namespace fastformer
