#include "memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <new>

#ifdef FASTFORMER_TEST_BUILD
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, size)
#define ASAN_UNPOISON_MEMORY_REGION(address, size)
#endif

namespace fastformer {
namespace {

constexpr Index kCacheLine = 64;
constexpr Index kHugePage = 2 << 20;

// Only the pages that a call touches take up memory.
constexpr Index kKeptBytes = 16 << 20;
// These need no lock, which a fork could leave locked for ever.
std::atomic<Pages*> kept[4];

Index with_gap(Index bytes) { return round_up(bytes, kCacheLine) + kCacheLine; }

}  // namespace

Pages::Pages(Index bytes) : size_(bytes), mapped_bytes_(bytes + kHugePage) {
  void* mapping =
      mmap(nullptr, mapped_bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  mapping_ = static_cast<std::byte*>(mapping);
  data_ = mapping_ + -reinterpret_cast<uintptr_t>(mapping) % kHugePage;
#ifdef MADV_HUGEPAGE
  madvise(data_, bytes - bytes % kHugePage, MADV_HUGEPAGE);  // a hint, which may be refused
#endif
}

Pages::~Pages() {
  ASAN_UNPOISON_MEMORY_REGION(data_, size_);
  munmap(mapping_, mapped_bytes_);
}

Index Pages::size_for(const std::vector<Index>& parts) {
  Index size = 0;
  for (const Index bytes : parts) size += with_gap(bytes);
  return size;
}

std::vector<std::byte*> Pages::divide(const std::vector<Index>& parts) {
  ASAN_POISON_MEMORY_REGION(data_, size_);
  std::vector<std::byte*> starts;
  std::byte* next = data_;
  for (const Index bytes : parts) {
    ASAN_UNPOISON_MEMORY_REGION(next, bytes);
    starts.push_back(next);
    next += with_gap(bytes);
  }
  return starts;
}

Scratch::Scratch(Index bytes) {
  if (bytes <= kKeptBytes) {
    for (auto& slot : kept) {
      pages_.reset(slot.exchange(nullptr));
      if (pages_) return;
    }
  }
  pages_ = std::make_unique<Pages>(std::max(bytes, kKeptBytes));
}

Scratch::~Scratch() {
  if (pages_->size() > kKeptBytes) return;
  for (auto& slot : kept) {
    pages_.reset(slot.exchange(pages_.release()));
    if (!pages_) return;
  }
}

}  // namespace fastformer
