// A decoded kernel: what the decoder produces and the scheduler runs.
#pragma once

#include <deque>
#include <string>

#include "ptx.h"
#include "syntax.h"

namespace ptx {

using Mask = u32;  // one bit per lane
constexpr int warp_size = 32;
constexpr Mask all_lanes = ~0u;

// The index of a predicate, or of a row of 32-bit lanes. A 64-bit value takes two adjacent rows,
// low half first. Narrower values leave their upper bits unspecified. Constants and special
// registers have negative indices, so that poisoning the registers leaves them alone.
using Slot = s32;
constexpr Slot false_predicate = 0, true_predicate = 1, carry_predicate = 2;

// Shared addresses start here, as on hardware, which aligns swizzled tiles and makes 0 invalid.
constexpr u32 shared_base = 1024;

struct Warp;
struct Instruction;
using Handler = void (*)(Warp&, const Instruction&, Mask);

enum class Flow : u8 {
  next,
  rounded,  // runs under the directed rounding in `mode`
  branch,   // to `immediate`
  exit,
  members,     // waits for the lanes named in slots[members_slot]
  whole_warp,  // waits for all 32 lanes
  barrier,     // slots: barrier, thread count, and for a reduction its result and input
};
constexpr int members_slot = 6;

enum class Rounding : u8 { nearest, zero, down, up, away };
enum class BarrierKind : u8 { sync, arrive, count, all, any };

// An instruction's modifiers. `variant` means what its handler says.
struct Mode {
  Type to = Type::b32, from = Type::b32;
  u8 variant = 0;
  Rounding rounding = Rounding::nearest;
  bool flush = false, saturate = false, finite = false, relu = false;
};

struct Instruction {
  Handler run = nullptr;
  Slot guard = true_predicate;
  Flow flow = Flow::next;
  bool guard_negated = false;
  bool counted = false;  // false for the later steps of a statement that takes several
  Space space = Space::generic;
  Mode mode;
  Slot slots[7] = {};  // the destination comes first
  s64 immediate = 0;
  const Slot* list = nullptr;  // vector operands
};

enum class Special : u8 {
  tid_x,
  tid_y,
  tid_z,
  ntid_x,
  ntid_y,
  ntid_z,
  ctaid_x,
  ctaid_y,
  ctaid_z,
  nctaid_x,
  nctaid_y,
  nctaid_z,
  laneid,
  warpid,
  lanemask_eq,
  lanemask_lt,
  lanemask_le,
  lanemask_gt,
  lanemask_ge,
  dynamic_smem_size,
};

// Where an instruction came from, for messages.
struct Origin {
  std::string_view text;
  Location location;
  std::string unsupported;  // why it could not be decoded, if so
};

// A module's .global and .const variables.
struct Statics {
  std::map<std::string_view, std::vector<u8>> globals;
  std::map<std::string_view, u32> constant_offsets;
  std::vector<u8> constants;
};

struct Program {
  const Source* source = nullptr;
  const Function* function = nullptr;
  Statics* statics = nullptr;
  std::vector<Instruction> code;
  std::vector<Origin> origins;
  std::deque<std::vector<Slot>> lists;
  std::vector<u32> constants;  // constants[i] fills row -1 - i
  std::vector<std::pair<Slot, Special>> specials;
  Slot rows = 0, predicates = 3;
  std::vector<size_t> parameter_offsets, parameter_sizes;
  size_t parameter_bytes = 0, local_bytes = 0, static_shared_bytes = 0;
  size_t dynamic_shared_offset = 0;
};

Program decode(const Source& source, const Function& kernel, Statics& statics);
Counts execute(const Program& program, Dim grid, Dim block, size_t dynamic_shared_bytes,
               const void* const* parameters, Lookup lookup);

}  // namespace ptx
