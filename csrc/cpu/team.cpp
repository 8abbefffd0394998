#include "team.h"

#include <exception>
#include <system_error>
#include <thread>
#include <vector>

namespace fastformer {
namespace {

// Spins briefly, and then lets others have the core. With more threads than cores, the thread that
// is waited for may be among them.
class Backoff {
 public:
  void wait() {
    if (spins_ == kMostSpins) return std::this_thread::yield();
    ++spins_;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }

 private:
  static constexpr int kMostSpins = 1000;
  int spins_ = 0;
};

}  // namespace

void Team::run(Threads threads, const std::function<void(Team&)>& lead) {
  Team team(threads.count);
  if (threads.count == 1) return lead(team);

  // An exception may not cross the OpenMP runtime, nor leave the others spinning.
  std::exception_ptr error;
  auto take_part = [&, leader = std::this_thread::get_id()] {
    if (std::this_thread::get_id() != leader) return team.follow();
    try {
      lead(team);
    } catch (...) {
      error = std::current_exception();
    }
    team.dismissed_.store(true, std::memory_order_relaxed);
  };

  if (threads.openmp) {
    const auto body = [](void* part) { (*static_cast<decltype(take_part)*>(part))(); };
    threads.openmp(body, &take_part, threads.count, 0);
  } else {
    std::vector<std::thread> others;
    others.reserve(threads.count - 1);
    try {
      for (int i = 1; i < threads.count; ++i) others.emplace_back(take_part);
    } catch (const std::system_error&) {
      // The process may start no more threads, so those that it has do the work.
    }
    take_part();
    for (std::thread& other : others) other.join();
  }
  if (error) std::rethrow_exception(error);
}

std::optional<Index> Team::Queue::claim(bool from_the_front) {
  Unclaimed left = unclaimed.load(std::memory_order_relaxed);
  while (left.begin < left.end) {
    const Unclaimed rest = from_the_front ? Unclaimed{left.begin + 1, left.end}
                                          : Unclaimed{left.begin, left.end - 1};
    if (unclaimed.compare_exchange_weak(left, rest, std::memory_order_acquire))
      return from_the_front ? left.begin : rest.end;
  }
  return std::nullopt;
}

void Team::share(const Job& job) {
  if (job.count == 1) return job.call(job.task, 0, 0);
  unfinished_.store(job.count, std::memory_order_relaxed);
  for (size_t thread = 0; thread < queues_.size(); ++thread) {
    const Range tasks = Range{0, job.count}.part(thread, queues_.size());
    queues_[thread].job = job;
    queues_[thread].unclaimed.store({int32_t(tasks.begin), int32_t(tasks.end)},
                                    std::memory_order_release);
  }
  work(0);
  for (Backoff backoff; unfinished_.load(std::memory_order_acquire) > 0;) backoff.wait();
}

void Team::work(int thread) {
  Index finished = 0;
  for (size_t i = 0; i < queues_.size(); ++i) {
    Queue& queue = queues_[(thread + i) % queues_.size()];
    for (; const auto index = queue.claim(i == 0); ++finished)
      queue.job.call(queue.job.task, *index, thread);
  }
  if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void Team::follow() {
  const int thread = ++followers_;
  for (Backoff backoff; !dismissed_.load(std::memory_order_relaxed); backoff.wait()) {
    const Unclaimed own = queues_[thread].unclaimed.load(std::memory_order_relaxed);
    if (own.begin == own.end) continue;
    work(thread);
    backoff = {};
  }
}

}  // namespace fastformer
