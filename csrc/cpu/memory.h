// Memory for packed matrices and for a call's scratch. It is mapped from the operating system, and
// not taken from malloc, so that all of it goes back when it is freed.
#pragma once

#include <memory>
#include <vector>

#include "kernels.h"

namespace fastformer {

// Pages that begin as zeros, and are huge where the system offers that.
class Pages {
 public:
  explicit Pages(Index bytes);
  ~Pages();
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;

  Index size() const { return size_; }
  static Index size_for(const std::vector<Index>& parts);
  // Lays out arrays of these many bytes, each on a cache line. The address sanitizer reports any
  // access between them.
  std::vector<std::byte*> divide(const std::vector<Index>& parts);

 private:
  Index size_, mapped_bytes_;
  std::byte *mapping_, *data_;
};

// One call's scratch. A few small ones are kept for later calls, since the page faults of fresh
// memory would be felt in a short call. Larger ones are freed, so what is kept has a fixed bound.
class Scratch {
 public:
  explicit Scratch(Index bytes);
  ~Scratch();

  Pages* operator->() const { return pages_.get(); }

 private:
  std::unique_ptr<Pages> pages_;
};

}  // namespace fastformer
