#include "memory.h"

#include <algorithm>
#include <cstdio>

namespace ptx {
namespace {

using Addresses = std::array<u64, warp_size>;

std::string hex(u64 value) {
  char text[24];
  std::snprintf(text, sizeof text, "0x%llx", static_cast<unsigned long long>(value));
  return text;
}

std::string sized(unsigned bytes, const char* space) {
  return std::to_string(bytes) + "-byte " + space + " access";
}

std::optional<Range> find_static(const Program& program, u64 address) {
  for (const auto& [name, storage] : program.statics->globals) {
    Range range{global_address(storage),
                global_address(storage) + storage.size() - global_alignment};
    if (range.holds(address, 1)) return range;
  }
  return std::nullopt;
}

std::optional<Range> find_allocation(Block& block, u64 address) {
  for (const Range& range : block.recent_allocations)
    if (range.holds(address, 1)) return range;
  std::optional<Range> found = find_static(*block.program, address);
  if (uintptr_t begin, end; !found && block.lookup(address, &begin, &end))
    found = Range{begin, end};
  if (found)
    block.recent_allocations[block.next_recent++ % block.recent_allocations.size()] = *found;
  return found;
}

// The allocation that a stray address most likely belongs to, among those in recent use.
std::optional<Range> nearest_allocation(const Block& block, u64 address) {
  std::optional<Range> nearest;
  u64 least = 1 << 30;
  for (const Range& range : block.recent_allocations) {
    u64 distance = std::min(range.begin - address, address - range.end);
    if (range.end && distance < least) nearest = range, least = distance;
  }
  return nearest;
}

void check_global(Block& block, int lane, u64 address, unsigned bytes, unsigned alignment) {
  if (address & (alignment - 1))
    throw LaneFault{lane, "misaligned " + sized(alignment, "global") + " at " + hex(address)};
  if (!block.lookup) return;
  std::optional<Range> range = find_allocation(block, address);
  if (range && range->holds(address, bytes)) return;
  std::string what = sized(bytes, "global") + " at " + hex(address) + " is out of bounds";
  if (!range) range = nearest_allocation(block, address);
  if (range)
    what += ": offset " + std::to_string(s64(address - range->begin)) + " in an allocation of " +
            std::to_string(range->end - range->begin) + " bytes";
  throw LaneFault{lane, what};
}

// Inactive lanes copy the first active one, so that later loops need no mask.
void gather(const Warp& warp, Slot base, s64 offset, Mask lanes, Addresses& out) {
  Row low = warp.rows[base], high = warp.rows[base + 1];
  int first = first_lane(lanes);
  for_lanes(~lanes, [&](int lane) { low[lane] = low[first], high[lane] = high[first]; });
  for (int lane = 0; lane < warp_size; lane++)
    out[lane] = (low[lane] | u64(high[lane]) << 32) + offset;
}

unsigned count_sectors(const Addresses& addresses) {
  Row sectors;
  for (int lane = 0; lane < warp_size; lane++) sectors[lane] = addresses[lane] / 32;
  unsigned count = 0;
  for (Mask left = all_lanes; left; count++) {
    u32 sector = sectors[first_lane(left)];
    Mask same = 0;
    for (int lane = 0; lane < warp_size; lane++)
      same |= lane_bit[lane] & -u32(sectors[lane] == sector);
    left &= ~same;
  }
  return count;
}

// Most warps touch sectors in rising order, which makes them quicker to count.
unsigned count_sectors(const Addresses& addresses, Mask lanes) {
  unsigned count = 0;
  u64 previous = 0;
  bool rising = true;
  for_lanes(lanes, [&](int lane) {
    u64 sector = addresses[lane] / 32;
    count += sector != previous;
    rising &= sector >= previous;
    previous = sector;
  });
  return rising ? count : count_sectors(addresses);
}

bool all_in_one_allocation(Block& block, const Addresses& addresses, unsigned bytes) {
  u64 lowest = ~u64(0), highest = 0, any_bits = 0;
  for (u64 address : addresses) {
    lowest = std::min(lowest, address);
    highest = std::max(highest, address);
    any_bits |= address;
  }
  if (any_bits & (bytes - 1)) return false;
  if (!block.lookup) return true;
  std::optional<Range> range = find_allocation(block, lowest);
  return range && range->holds(lowest, bytes) && range->holds(highest, bytes);
}

void resolve_global(Warp& warp, const Instruction& instruction, Mask lanes, unsigned bytes,
                    Access access, Pointers& out) {
  Block& block = *warp.block;
  Addresses addresses;
  gather(warp, instruction.slots[0], instruction.immediate, lanes, addresses);
  if (!all_in_one_allocation(block, addresses, bytes))
    for_lanes(lanes, [&](int lane) { check_global(block, lane, addresses[lane], bytes, bytes); });
  if (access == Access::store && block.stores)
    for_lanes(lanes, [&](int lane) { block.stores->store(lane, addresses[lane], bytes); });
  std::memcpy(out.data(), addresses.data(), sizeof out);
  u64 total = u64(std::popcount(lanes)) * bytes, sectors = count_sectors(addresses, lanes);
  if (access != Access::store)
    block.counts.bytes_loaded += total, block.counts.sectors_loaded += sectors;
  if (access != Access::load)
    block.counts.bytes_stored += total, block.counts.sectors_stored += sectors;
}

// A space whose addresses are offsets: `stride` apart for each lane, and valid in [begin, end).
struct Bank {
  const char* name;
  u8* data;
  u32 begin, end, stride;
};

Bank bank_of(Warp& warp, Space space) {
  Block& block = *warp.block;
  u32 frame = block.program->local_bytes;
  std::vector<u8>& constants = block.program->statics->constants;
  switch (space) {
    case Space::shared:
      return {"shared", block.shared.data(), shared_base, u32(block.shared.size()), 0};
    case Space::local:
      return {"local", warp.local.data(), 0, frame, frame};
    case Space::param:
      return {"parameter", block.parameters.data(), 0, u32(block.parameters.size()), 0};
    default:
      return {"constant", constants.data(), 0, u32(constants.size()), 0};
  }
}

[[noreturn]] void fail_in_bank(const char* name, u32 begin, u32 end, int lane, u32 address,
                               unsigned bytes) {
  std::string what = sized(bytes, name) + " at offset " + std::to_string(s32(address - begin));
  if (address & (bytes - 1)) throw LaneFault{lane, "misaligned " + what};
  throw LaneFault{lane,
                  what + " is out of bounds: there are " + std::to_string(end - begin) + " bytes"};
}

void resolve_bank(Warp& warp, const Instruction& instruction, Space space, Mask lanes,
                  unsigned bytes, Access access, Pointers& out) {
  const Bank bank = bank_of(warp, space);
  if (access != Access::load && (space == Space::param || space == Space::constant))
    throw LaneFault{first_lane(lanes), std::string("write to ") + bank.name + " memory"};
  Row addresses = warp.rows[instruction.slots[0]];
  u32 offset = instruction.immediate, size = bank.end - bank.begin,
      starts = size < bytes ? 0 : size - bytes + 1;
  Mask bad = 0;
  for (int lane = 0; lane < warp_size; lane++) {
    u32 address = addresses[lane] += offset;
    bad |= lane_bit[lane] & -u32((address - bank.begin >= starts) | ((address & (bytes - 1)) != 0));
  }
  if (bad &= lanes)
    fail_in_bank(bank.name, bank.begin, bank.end, first_lane(bad), addresses[first_lane(bad)],
                 bytes);
  for (int lane = 0; lane < warp_size; lane++)
    out[lane] = reinterpret_cast<u8*>(u64(bank.data) + (addresses[lane] + lane * bank.stride));
}

std::optional<u32> shared_address(const Block& block, const u8* at) {
  u64 address = u64(at) - u64(block.shared.data());
  return block.races && address < block.shared.size() ? std::optional<u32>(address) : std::nullopt;
}

}  // namespace

void resolve(Warp& warp, const Instruction& instruction, Mask lanes, unsigned bytes, Access access,
             Pointers& out) {
  if (instruction.space == Space::global)
    return resolve_global(warp, instruction, lanes, bytes, access, out);
  if (instruction.space != Space::generic)
    return resolve_bank(warp, instruction, instruction.space, lanes, bytes, access, out);
  Addresses addresses;
  gather(warp, instruction.slots[0], instruction.immediate, lanes, addresses);
  Pointers part;
  for (Space space : {Space::shared, Space::local, Space::param, Space::constant, Space::global}) {
    Mask inside = 0;
    for (int lane = 0; lane < warp_size; lane++)
      inside |= lane_bit[lane] & -u32(addresses[lane] >> 32 == window(space));
    inside = space == Space::global ? lanes : inside & lanes;
    if (!inside) continue;
    if (space == Space::global)
      resolve_global(warp, instruction, inside, bytes, access, part);
    else
      resolve_bank(warp, instruction, space, inside, bytes, access, part);
    for_lanes(inside, [&](int lane) { out[lane] = part[lane]; });
    lanes &= ~inside;
  }
}

void resolve_sized(Warp& warp, Slot base, s64 offset, Mask lanes, unsigned alignment,
                   const Row& sizes, Pointers& out) {
  Block& block = *warp.block;
  Addresses addresses;
  gather(warp, base, offset, lanes, addresses);
  if (!all_in_one_allocation(block, addresses, alignment))
    for_lanes(lanes, [&](int lane) {
      check_global(block, lane, addresses[lane], sizes[lane], alignment);
    });
  std::memcpy(out.data(), addresses.data(), sizeof out);
  for_lanes(lanes, [&](int lane) { block.counts.bytes_loaded += sizes[lane]; });
  block.counts.sectors_loaded += count_sectors(addresses, lanes);
}

void fail_in_shared(const Warp& warp, int lane, u32 address, unsigned bytes) {
  fail_in_bank("shared", shared_base, warp.block->shared.size(), lane, address, bytes);
}

void note_read(Warp& warp, int lane, const u8* at, unsigned bytes) {
  if (auto address = shared_address(*warp.block, at))
    warp.block->races->read(warp.index, lane, *address, bytes);
}

void note_write(Warp& warp, int lane, const u8* at, unsigned bytes, const void* data) {
  if (auto address = shared_address(*warp.block, at))
    warp.block->races->write(warp.index, lane, *address, bytes, at, static_cast<const u8*>(data));
}

Instruction& emit_access(Decoder& d, Handler run, Decoder::Address address) {
  Instruction& instruction = d.emit(run, {address.base});
  instruction.space = address.space;
  instruction.immediate = address.offset;
  return instruction;
}

void take_hints(Decoder& d) {
  d.take_one({"weak", "volatile", "relaxed", "acquire", "release", "acq_rel", "sc"});
  d.take_one({"cta", "gpu", "sys"});
  d.take_one({"ca", "cg", "cs", "lu", "cv", "wb", "wt"});
  d.take("nc");
  d.take_prefixed("L1::");
  if (d.take("L2::cache_hint")) d.operand();
  while (!d.take_prefixed("L2::").empty()) {
  }
}

std::string static_string(const Program& program, u64 address) {
  std::optional<Range> range = find_static(program, address);
  if (!range) return "?";
  const char* text = reinterpret_cast<const char*>(address);
  return {text, strnlen(text, range->end - address)};
}

}  // namespace ptx
