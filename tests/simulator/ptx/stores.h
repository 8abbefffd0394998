// Finds a byte of global memory that two blocks of one launch store to. Blocks run in no fixed
// order on a GPU, so which of them wins is undefined. Atomic updates are not stores.
#pragma once

#include <array>
#include <unordered_map>

#include "types.h"

namespace ptx {

class StoreDetector {
 public:
  void begin_block(u32 index) { stamp_ = index + 1; }
  void store(int lane, u64 address, unsigned bytes);

 private:
  // An access is aligned to its size, so it never spans two pages.
  static constexpr u64 page_bytes = 1024;
  using Page = std::array<u32, page_bytes>;  // each byte's block plus one, or zero
  std::unordered_map<u64, Page> pages_;
  Page* recent_ = nullptr;
  u64 recent_number_ = ~u64(0);
  u32 stamp_ = 0;
};

}  // namespace ptx
