#include "stores.h"

#include "machine.h"

namespace ptx {

void StoreDetector::store(int lane, u64 address, unsigned bytes) {
  if (u64 number = address / page_bytes; number != recent_number_) {
    recent_ = &pages_[number];
    recent_number_ = number;
  }
  u32* stamps = recent_->data() + address % page_bytes;
  for (unsigned i = 0; i < bytes; i++) {
    if (stamps[i] && stamps[i] != stamp_)
      throw LaneFault{lane, "two blocks store to one global address: block number " +
                                std::to_string(stamps[i] - 1) + " did so first"};
    stamps[i] = stamp_;
  }
}

}  // namespace ptx
