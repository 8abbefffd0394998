// Runs a launch: blocks one after another, and each warp until it must wait for the others.
//
// Within a warp, the lanes at the lowest address run first, which brings divergent lanes together
// again. Correctness does not rest on that: instructions that need other lanes wait for them.
#include <algorithm>
#include <cfenv>
#include <cstdlib>

#include "machine.h"

namespace ptx {
namespace {

constexpr unsigned barrier_count = 16;
// A warp that loops this often lets the others run, in case it spins on one of their results.
constexpr unsigned loops_per_turn = 1 << 16;
constexpr u64 most_instructions_per_block = 2'000'000'000;

bool environment_is(const char* name, std::string_view value) {
  const char* found = std::getenv(name);
  return found && found == value;
}

// The host may have changed the rounding or turned subnormals off.
struct DefaultFloatEnvironment {
  std::fenv_t saved;
  DefaultFloatEnvironment() { std::fegetenv(&saved), std::fesetenv(FE_DFL_ENV); }
  ~DefaultFloatEnvironment() { std::fesetenv(&saved); }
};

u64 volume(Dim dim) { return u64(dim.x) * dim.y * dim.z; }

Dim position_in(Dim extent, u64 index) {
  return {unsigned(index % extent.x), unsigned(index / extent.x % extent.y),
          unsigned(index / extent.x / extent.y)};
}

std::string to_string(Dim dim) {
  return "(" + std::to_string(dim.x) + ", " + std::to_string(dim.y) + ", " + std::to_string(dim.z) +
         ")";
}

class Launch {
 public:
  Launch(const Program& program, Dim grid, Dim shape, size_t dynamic_shared_bytes,
         const void* const* parameters, Lookup lookup)
      : program_(program),
        code_(program.code.data()),
        grid_(grid),
        shape_(shape),
        dynamic_shared_bytes_(dynamic_shared_bytes) {
    check_shape();
    block_.program = &program;
    block_.lookup = lookup;
    block_.parameters.resize(program.parameter_bytes);
    for (size_t i = 0; i < program.parameter_sizes.size(); i++)
      std::memcpy(&block_.parameters[program.parameter_offsets[i]], parameters[i],
                  program.parameter_sizes[i]);
    block_.shared.resize(shared_base + (dynamic_shared_bytes
                                            ? program.dynamic_shared_offset + dynamic_shared_bytes
                                            : program.static_shared_bytes));
    if (environment_is("SIMULATED_GPU_RACES", "1")) block_.races.emplace(block_.shared.size());
    // Inductor's kernels let several blocks store one broadcast value.
    if (volume(grid) > 1 && !program.function->name.starts_with("triton_")) block_.stores.emplace();
    create_warps();
  }

  Counts run() {
    DefaultFloatEnvironment environment;
    try {
      for (u64 i = 0, blocks = volume(grid_); i < blocks; i++) {
        u64 index = reversed_ ? blocks - 1 - i : i;
        position_ = position_in(grid_, index);
        if (block_.stores) block_.stores->begin_block(index);
        run_block();
      }
    } catch (const LaneFault& fault) {
      throw Fault(fault.what + describe(fault.lane));
    } catch (const Unsupported& error) {
      throw Unsupported(std::string("not supported: ") + error.what() +
                        describe(first_lane(warp_->live)));
    }
    return block_.counts;
  }

 private:
  struct Barrier {
    unsigned arrived = 0, expected = 0;  // in threads; nothing expected means every live warp
    unsigned voters = 0, votes = 0;
  };

  const Program& program_;
  const Instruction* code_;
  Dim grid_, shape_, position_;
  size_t dynamic_shared_bytes_;
  bool reversed_ = environment_is("SIMULATED_GPU_ORDER", "reverse");
  Block block_;
  std::vector<Warp> warps_;
  std::vector<Mask> predicates_;
  std::array<Barrier, barrier_count> barriers_;
  unsigned loops_left_ = 0;
  Warp* warp_ = nullptr;  // with current_, for messages
  const Instruction* current_ = nullptr;

  void check_shape() const {
    const Function& kernel = *program_.function;
    u64 threads = volume(shape_);
    if (!threads || threads > (kernel.most_threads ? kernel.most_threads : 1024) ||
        (kernel.required_threads && threads != kernel.required_threads))
      throw Fault("kernel " + std::string(kernel.name) + " cannot run in blocks of " +
                  to_string(shape_));
    if (!volume(grid_) || grid_.x > 0x7FFFFFFF || grid_.y > 65535 || grid_.z > 65535)
      throw Fault("kernel " + std::string(kernel.name) + " cannot run in a grid of " +
                  to_string(grid_));
  }

  std::string describe(int lane) const {
    const Origin& origin = program_.origins[current_ - code_];
    std::string text = "\n  in kernel " + std::string(program_.function->name) + ", block " +
                       to_string(position_) + ", thread " +
                       to_string(position_in(shape_, warp_->index * warp_size + lane)) + "\n  at " +
                       std::string(origin.text.substr(0, 400));
    if (auto file = program_.source->files.find(origin.location.file);
        file != program_.source->files.end())
      text += "\n  from " + std::string(file->second) + ":" + std::to_string(origin.location.line);
    return text;
  }

  void create_warps() {
    // Kept between launches, because faulting in fresh pages would outlast a small kernel.
    static thread_local std::vector<Row> storage;
    size_t count = (volume(shape_) + warp_size - 1) / warp_size,
           constants = program_.constants.size();
    size_t rows_per_warp = constants + program_.rows;
    if (storage.size() < count * rows_per_warp) storage.resize(count * rows_per_warp);
    predicates_.resize(count * program_.predicates);
    warps_.resize(count);
    for (size_t i = 0; i < count; i++) {
      Warp& warp = warps_[i];
      warp.index = reversed_ ? count - 1 - i : i;
      warp.block = &block_;
      warp.rows = storage.data() + i * rows_per_warp + constants;
      warp.predicates = &predicates_[i * program_.predicates];
      for (size_t c = 0; c < constants; c++)
        std::fill_n(warp.rows[-1 - Slot(c)].lane, warp_size, program_.constants[c]);
      for (auto [slot, special] : program_.specials)
        for (int lane = 0; lane < warp_size; lane++)
          warp.rows[slot][lane] = special_value(special, warp.index, lane);
    }
  }

  u32 special_value(Special special, unsigned warp, unsigned lane) const {
    if (special < Special::laneid) {
      Dim triples[] = {position_in(shape_, warp * warp_size + lane), shape_, position_, grid_};
      Dim triple = triples[int(special) / 3];
      return std::array{triple.x, triple.y, triple.z}[int(special) % 3];
    }
    Mask own = 1u << lane;
    switch (special) {
      case Special::laneid:
        return lane;
      case Special::warpid:
        return warp;
      case Special::lanemask_eq:
        return own;
      case Special::lanemask_lt:
        return own - 1;
      case Special::lanemask_le:
        return own | (own - 1);
      case Special::lanemask_gt:
        return ~(own | (own - 1));
      case Special::lanemask_ge:
        return ~(own - 1);
      default:
        return dynamic_shared_bytes_;
    }
  }

  void reset(Warp& warp) {
    u64 threads = volume(shape_) - warp.index * warp_size;
    warp.live = threads >= warp_size ? all_lanes : (1u << threads) - 1;
    warp.paths.assign(1, {0, warp.live});
    std::memset(warp.rows, poison_byte, program_.rows * sizeof(Row));
    std::fill_n(warp.predicates, program_.predicates, poison);
    warp.predicates[false_predicate] = 0;
    warp.local.assign(program_.local_bytes * warp_size, poison_byte);
    warp.copies.clear();
    warp.copy_groups = {};
    warp.matrix_reads.clear();
    warp.matrix_groups = 0;
    for (auto [slot, special] : program_.specials)
      if (special >= Special::ctaid_x && special <= Special::ctaid_z)
        std::fill_n(warp.rows[slot].lane, warp_size, special_value(special, 0, 0));
  }

  void run_block() {
    std::fill(block_.shared.begin() + shared_base, block_.shared.end(), poison_byte);
    if (block_.races) block_.races->barrier();
    barriers_ = {};
    block_.counts.warps += warps_.size();
    u64 limit = block_.counts.instructions + most_instructions_per_block;
    for (bool first = true;; first = false) {
      bool ran = false;
      unsigned live_warps = 0;
      for (Warp& warp : warps_) {
        if (first) reset(warp);
        if (warp.live && !warp.at_barrier) run_warp(warp), ran = true;
        live_warps += warp.live != 0;
      }
      if (!live_warps) return;
      if (block_.counts.instructions > limit)
        throw LaneFault{0, "deadlock: the block does not finish"};
      if (!release_barriers(live_warps) && !ran) {
        warp_ = &*std::find_if(warps_.begin(), warps_.end(),
                               [](const Warp& warp) { return warp.live; });
        current_ = warp_->at_barrier;
        throw LaneFault{first_lane(warp_->live), "deadlock: too few threads reach this barrier"};
      }
    }
  }

  static u32 uniform(const Warp& warp, Slot slot) { return warp.rows[slot][first_lane(warp.live)]; }

  void arrive(Warp& warp, const Instruction& instruction) {
    u32 name = uniform(warp, instruction.slots[0]);
    if (name >= barrier_count)
      throw LaneFault{first_lane(warp.live), "there is no barrier " + std::to_string(name)};
    Barrier& barrier = barriers_[name];
    barrier.arrived += warp_size;
    barrier.expected = uniform(warp, instruction.slots[1]);
    barrier.voters += std::popcount(warp.live);
    barrier.votes += std::popcount(warp.live & warp.predicates[instruction.slots[3]]);
    if (BarrierKind(instruction.mode.variant) != BarrierKind::arrive)
      warp.at_barrier = &instruction;
    block_.counts.barriers++;
  }

  static void leave(Warp& warp, const Barrier& barrier) {
    Slot result = warp.at_barrier->slots[2];
    auto kind = BarrierKind(warp.at_barrier->mode.variant);
    bool holds = kind == BarrierKind::all ? barrier.votes == barrier.voters : barrier.votes != 0;
    if (kind == BarrierKind::count)
      std::fill_n(warp.rows[result].lane, warp_size, barrier.votes);
    else if (kind != BarrierKind::sync)
      warp.predicates[result] = holds ? all_lanes : 0;
    warp.at_barrier = nullptr;
  }

  bool release_barriers(unsigned live_warps) {
    bool released = false;
    for (u32 name = 0; name < barrier_count; name++) {
      Barrier& barrier = barriers_[name];
      unsigned needed = barrier.expected ? barrier.expected : live_warps * warp_size;
      if (barrier.arrived < needed) continue;
      for (Warp& warp : warps_)
        if (warp.at_barrier && uniform(warp, warp.at_barrier->slots[0]) == name)
          leave(warp, barrier);
      barrier = {};
      released = true;
    }
    if (released && block_.races) block_.races->barrier();
    return released;
  }

  static Mask members(const Warp& warp, const Instruction& instruction, Mask active) {
    if (instruction.flow != Flow::members) return warp.live;
    const Row& masks = warp.rows[instruction.slots[members_slot]];
    Mask named = 0, strangers = 0;
    for (int lane = 0; lane < warp_size; lane++) {
      named |= masks[lane] & -u32((active & lane_bit[lane]) != 0);
      strangers |= lane_bit[lane] & ~masks[lane];
    }
    if (strangers & active)
      throw LaneFault{first_lane(strangers & active), "a thread is not in its own member mask"};
    return named & warp.live;
  }

  static Mask enabled(const Warp& warp, const Instruction& instruction, Mask lanes) {
    return lanes & (warp.predicates[instruction.guard] ^ -Mask(instruction.guard_negated));
  }

  // Removes the paths at `pc` and returns their lanes.
  static Mask take_paths(Warp& warp, u32 pc) {
    Mask lanes = 0;
    std::erase_if(warp.paths,
                  [&](const Path& path) { return path.pc == pc && (lanes |= path.lanes); });
    return lanes;
  }

  static u32 lowest_ready(const Warp& warp) {
    u32 lowest = ~0u;
    for (const Path& path : warp.paths)
      if (!path.waiting) lowest = std::min(lowest, path.pc);
    return lowest;
  }

  // Every lane waits. That is legal only for bar.warp.sync, whose instances all match each other.
  void release_warp_barriers(Warp& warp) {
    auto is_warp_barrier = [&](const Path& path) {
      return code_[path.pc].flow == Flow::members && !code_[path.pc].run;
    };
    Mask present = 0;
    for (const Path& path : warp.paths)
      if (is_warp_barrier(path)) present |= path.lanes;
    for (Path& path : warp.paths)
      if (is_warp_barrier(path) &&
          !(members(warp, code_[path.pc], enabled(warp, code_[path.pc], path.lanes)) & ~present))
        path = {path.pc + 1, path.lanes};
    if (lowest_ready(warp) != ~0u) return;
    current_ = &code_[warp.paths[0].pc];
    throw LaneFault{first_lane(warp.paths[0].lanes),
                    "deadlock: other lanes of the warp wait at " +
                        std::string(program_.origins[warp.paths.back().pc].text)};
  }

  void run_warp(Warp& warp) {
    warp_ = &warp;
    loops_left_ = loops_per_turn;
    while (warp.live && !warp.at_barrier && loops_left_) {
      if (lowest_ready(warp) == ~0u) release_warp_barriers(warp);
      u32 pc = lowest_ready(warp);
      run_path(warp, pc, take_paths(warp, pc));
    }
  }

  // Runs some lanes until they branch apart, wait, exit or catch up with other lanes.
  void run_path(Warp& warp, u32 pc, Mask lanes) {
    for (u32 others = lowest_ready(warp); pc < others; pc++) {
      const Instruction& instruction = *(current_ = &code_[pc]);
      Mask active = enabled(warp, instruction, lanes);
      block_.counts.instructions += instruction.counted;
      if (!active) continue;
      if (instruction.flow == Flow::next) [[likely]] {
        instruction.run(warp, instruction, active);
      } else if (instruction.flow == Flow::rounded) {
        constexpr int modes[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
        std::fesetround(modes[int(instruction.mode.rounding)]);
        instruction.run(warp, instruction, active);
        std::fesetround(FE_TONEAREST);
      } else if (instruction.flow == Flow::branch) {
        u32 target = instruction.immediate;
        loops_left_ -= target <= pc;
        if (active == lanes && loops_left_) {
          pc = target - 1;
          continue;
        }
        warp.paths.push_back({target, active});
        if (active != lanes) warp.paths.push_back({pc + 1, lanes & ~active});
        return;
      } else if (instruction.flow == Flow::exit) {
        // Nothing waits for a thread that has exited.
        warp.live &= ~active;
        for (Path& path : warp.paths) path.waiting = false;
        if (active != lanes) warp.paths.push_back({pc + 1, lanes & ~active});
        return;
      } else {
        if (!warp.paths.empty()) active = enabled(warp, instruction, lanes |= take_paths(warp, pc));
        if (members(warp, instruction, active) & ~lanes) {
          block_.counts.instructions -= instruction.counted;
          warp.paths.push_back({pc, lanes, true});
          return;
        }
        if (instruction.flow != Flow::members &&
            active != (instruction.flow == Flow::barrier ? warp.live : all_lanes))
          throw LaneFault{first_lane(active),
                          "only part of a warp runs an instruction that needs all of it"};
        if (instruction.flow == Flow::barrier) {
          arrive(warp, instruction);
          warp.paths.push_back({pc + 1, lanes});
          return;
        }
        if (instruction.run) instruction.run(warp, instruction, active);
      }
    }
    warp.paths.push_back({pc, lanes});
  }
};

}  // namespace

Counts execute(const Program& program, Dim grid, Dim block, size_t dynamic_shared_bytes,
               const void* const* parameters, Lookup lookup) {
  return Launch(program, grid, block, dynamic_shared_bytes, parameters, lookup).run();
}

}  // namespace ptx
