// The state of a running block and its warps.
#pragma once

#include <array>
#include <bit>
#include <cstring>

#include "program.h"
#include "races.h"
#include "stores.h"

namespace ptx {

// A NaN in every floating-point format, so that the use of undefined data shows.
constexpr u8 poison_byte = 0xFF;
constexpr u32 poison = ~0u;

// Thrown by handlers. The scheduler adds the kernel, the block and the instruction.
struct LaneFault {
  int lane;
  std::string what;
};

struct alignas(64) Row {
  u32 lane[warp_size];
  u32& operator[](int i) { return lane[i]; }
  u32 operator[](int i) const { return lane[i]; }
};

// A table, unlike a shift by the lane, lets the compiler vectorise loops that test a mask.
inline constexpr Row lane_bit = [] {
  Row row{};
  for (int lane = 0; lane < warp_size; lane++) row.lane[lane] = 1u << lane;
  return row;
}();

inline int first_lane(Mask lanes) { return std::countr_zero(lanes); }

template <class F>
inline void for_lanes(Mask lanes, F visit) {
  for (; lanes; lanes &= lanes - 1) visit(first_lane(lanes));
}

struct Range {
  u64 begin = 0, end = 0;
  bool holds(u64 address, u64 bytes) const {
    return address >= begin && address < end && bytes <= end - address;
  }
};

struct Block {
  const Program* program = nullptr;
  Lookup lookup = nullptr;
  std::array<Range, 8> recent_allocations;
  unsigned next_recent = 0;
  std::vector<u8> parameters;
  std::vector<u8> shared;  // indexed by shared address, so the first shared_base bytes are unused
  std::optional<RaceDetector> races;
  std::optional<StoreDetector> stores;
  Counts counts;
};

// Lanes that are at the same instruction.
struct Path {
  u32 pc;
  Mask lanes;
  bool waiting = false;  // for other lanes of the warp
};

// A cp.async whose data has been read and has not yet landed.
struct AsyncCopy {
  Row target, group;
  u8 data[warp_size][16];
  Mask lanes;
  unsigned bytes;
};

// Sixteen bytes of shared memory that an unfinished wgmma may still read.
struct AsyncRead {
  u32 address, group;
  u8 data[16];
};

struct Warp {
  Row* rows = nullptr;
  Mask* predicates = nullptr;
  Block* block = nullptr;
  unsigned index = 0;
  Mask live = 0;
  std::vector<Path> paths;
  const Instruction* at_barrier = nullptr;
  std::vector<u8> local;
  std::vector<AsyncCopy> copies;
  Row copy_groups;  // committed so far
  std::vector<AsyncRead> matrix_reads;
  u32 matrix_groups = 0;

  void write(Slot slot, const Row& values, Mask lanes) {
    Row& row = rows[slot];
    if (lanes == all_lanes) {
      row = values;
      return;
    }
#pragma GCC ivdep
    for (int lane = 0; lane < warp_size; lane++) {
      u32 chosen = lanes & lane_bit[lane] ? ~0u : 0;
      row[lane] = (values[lane] & chosen) | (row[lane] & ~chosen);
    }
  }

  void write_predicate(Slot slot, Mask values, Mask lanes) {
    predicates[slot] = (predicates[slot] & ~lanes) | (values & lanes);
  }

  u64 wide(Slot slot, int lane) const { return rows[slot][lane] | u64(rows[slot + 1][lane]) << 32; }
};

}  // namespace ptx
