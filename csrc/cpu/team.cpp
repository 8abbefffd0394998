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
  Team team;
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

void Team::share(const Job& job) {
  if (job.count == 1) return job.call(job.task, 0, 0);
  job_ = job;
  unfinished_.store(job.count, std::memory_order_relaxed);
  unclaimed_.store(job.count, std::memory_order_release);
  while (run_one_task(0)) continue;
  for (Backoff backoff; unfinished_.load(std::memory_order_acquire) > 0;) backoff.wait();
}

bool Team::run_one_task(int thread) {
  Index left = unclaimed_.load(std::memory_order_relaxed);
  do {
    if (left == 0) return false;
  } while (!unclaimed_.compare_exchange_weak(left, left - 1, std::memory_order_acquire));
  job_.call(job_.task, job_.count - left, thread);
  unfinished_.fetch_sub(1, std::memory_order_release);
  return true;
}

void Team::follow() {
  const int thread = ++followers_;
  for (Backoff backoff; !dismissed_.load(std::memory_order_relaxed);) {
    if (run_one_task(thread))
      backoff = {};
    else
      backoff.wait();
  }
}

}  // namespace fastformer
