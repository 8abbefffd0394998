// The loop over a program's stages, and how each stage's work is divided among threads.
//
// With many rows, each thread takes a block of rows through all steps of a row-wise stage: the
// output projection, the norm, the feed-forward and the next layer's Q, K and V. What passes
// between those steps never leaves the thread's cache, and no thread waits for another.
//
// With few rows, the time goes into streaming the weights. The threads then go through the steps
// together, and each multiplies all rows by its own strips of a matrix.
#include "program.h"

#include <algorithm>
#include <cstring>

namespace fastformer {
namespace {

// With fewer rows for each thread, reading every weight on every thread costs more than waiting
// for each other after each step.
constexpr Index kLeastBlockRows = 32;
// A light step, such as a norm, is shared out only in parts of at least this many rows.
constexpr Index kLeastSharedRows = 8;
// Each part of a sequence's queries packs the keys again.
constexpr Index kLeastSharedQueries = 48;
constexpr Index kTasksPerThread = 2;
// Strips are shared in finer parts, since those cost nothing but the claim.
constexpr Index kStripPartsPerThread = 8;
constexpr Index kUnlimited = INT32_MAX;

// Rows begin on a cache line, and lie an odd number of lines apart. At a power of two, the rows of
// a tile would compete for one set of the cache.
Index padded_stride(Index width) { return (ceil_div(width, 16) | 1) * 16; }

Range sequence_of(const Keys& keys, Index index) {
  return {keys.starts[index], keys.starts[index + 1]};
}

Index longest(const Keys& keys, Index sequences) {
  Index most = 0;
  for (Index i = 0; i < sequences; ++i) most = std::max(most, sequence_of(keys, i).size());
  return most;
}

Index most_rows(const Call& call) { return std::max({call.rows[0], call.rows[1], call.rows[2]}); }

// Rows that go through a row-wise stage together. The steps count them from 0.
struct Block {
  Range rows;
  Index scratch_row;  // where they lie in the buffers of Storage::block
  Team* team;         // that shares each step, or null if one thread has the block to itself
};

class Run {
 public:
  Run(const Program& program, const Call& call)
      : program_(program),
        kernels_(*program.kernels),
        call_(call),
        threads_(call.threads.count),
        block_rows_(threads_ * std::min(kBlockRows, ceil_div(most_rows(call), threads_))),
        sizes_(scratch_sizes()),
        scratch_(Pages::size_for(sizes_)),
        arrays_(scratch_->divide(sizes_)) {}

  void operator()(Team& team) const {
    for (const Stage& stage : program_.stages) {
      std::visit([&](const auto& each) { run_stage(each, team); }, stage);
      call_.between_stages();
    }
  }

 private:
  // Scratch memory: an array for each buffer, one for quantized inputs, and one for each thread.

  std::vector<Index> scratch_sizes() const {
    std::vector<Index> sizes;
    for (const Buffer& buffer : program_.buffers) {
      const Index rows = buffer.storage == Storage::whole   ? call_.rows_of(buffer.axis)
                         : buffer.storage == Storage::block ? block_rows_
                                                            : 0;
      sizes.push_back(rows * padded_stride(buffer.width) * sizeof(float));
    }
    Index attention = 0;
    for (const Stage& stage : program_.stages) {
      if (const auto* step = std::get_if<AttendStep>(&stage))
        attention = std::max(attention, attention_scratch(*step));
    }
    sizes.push_back(most_groups_ * block_rows_ * sizeof(InputGroup));
    sizes.insert(sizes.end(), threads_, attention * sizeof(float));
    return sizes;
  }

  Index most_groups() const {
    Index most = 0;
    for (const Stage& stage : program_.stages) {
      const auto* rows = std::get_if<RowStage>(&stage);
      if (!rows) continue;
      for (const RowStep& step : rows->steps) {
        const auto* matmul = std::get_if<MatmulStep>(&step);
        if (matmul && matmul->packed.matrix.int8)
          most = std::max(most, matmul->packed.matrix.groups());
      }
    }
    return most;
  }

  Index attention_scratch(const AttendStep& step) const {
    if (step.cache != kAbsent)
      return kernels_.cached_attention_scratch(step.heads, queries_per_cache(step),
                                               cached_keys(step));
    return kernels_.attention_scratch(step.heads.dim, longest(call_.own, call_.sequences),
                                      longest(keys_of(step), call_.sequences), step.disentangled);
  }

  float* thread_scratch(int thread) const {
    return reinterpret_cast<float*>(arrays_[program_.buffers.size() + 1 + thread]);
  }

  Rows<InputGroup> quantized(const Block& block) const {
    auto* groups = reinterpret_cast<InputGroup*>(arrays_[program_.buffers.size()]);
    return {groups + block.scratch_row * most_groups_, block.rows.size()};
  }

  // Operands.

  Rows<float> rows_of(Operand operand, Index row = 0, Index scratch_row = 0) const {
    if (operand.buffer == kAbsent) return {};
    const Buffer& buffer = program_.buffers[operand.buffer];
    const Rows<float> all = buffer.storage == Storage::given
                                ? Rows<float>{call_.given[operand.buffer], buffer.width}
                                : Rows<float>{reinterpret_cast<float*>(arrays_[operand.buffer]),
                                              padded_stride(buffer.width)};
    return all.from(buffer.storage == Storage::block ? scratch_row : row, operand.column);
  }

  Rows<float> rows_of(Operand operand, const Block& block) const {
    return rows_of(operand, block.rows.begin, block.scratch_row);
  }

  Index width_of(Operand operand) const { return program_.buffers[operand.buffer].width; }
  const float* vector(int number) const {
    return number == kAbsent ? nullptr : call_.vectors[number];
  }

  // Row-wise stages.

  void run_stage(const RowStage& stage, Team& team) const {
    const Range rows{0, call_.rows_of(stage.axis)};
    const auto run_steps = [&](const Block& block) {
      for (const RowStep& step : stage.steps)
        std::visit([&](const auto& each) { run_step(each, block); }, step);
    };
    if (rows.size() == 0) return;
    if (threads_ > 1 && rows.size() < threads_ * kLeastBlockRows)
      return run_steps({rows, 0, &team});
    const Index blocks = round_up(ceil_div(rows.size(), kBlockRows), threads_);
    team.for_each(blocks, [&](Index index, int thread) {
      run_steps({rows.part(index, blocks), thread * ceil_div(rows.size(), blocks), nullptr});
    });
  }

  template <typename Op>
  void run_kernel(void (*kernel)(const Op&, Range), const Op& op, const Block& block,
                  Index least_rows = kLeastSharedRows) const {
    const Range rows{0, block.rows.size()};
    if (!block.team) return kernel(op, rows);
    const Index parts = std::clamp(rows.size() / least_rows, Index{1}, threads_);
    block.team->for_each(parts, [&](Index index, int) { kernel(op, rows.part(index, parts)); });
  }

  void run_step(const MatmulStep& step, const Block& block) const {
    const Matrix& matrix = step.packed.matrix;
    const Matmul op{&matrix, step.activation, rows_of(step.x, block), quantized(block),
                    rows_of(step.out, block)};
    if (matrix.int8) run_kernel(kernels_.quantize, op, block);
    const Range rows{0, block.rows.size()}, strips{0, matrix.strips()};
    if (!block.team) return kernels_.matmul(op, rows, strips);
    // The rows are divided too if they exceed a block, or if there are more threads than strips.
    const Index strip_parts = std::min(strips.size(), threads_ * kStripPartsPerThread);
    const Index row_parts =
        std::max(ceil_div(rows.size(), kBlockRows),
                 std::min(ceil_div(threads_, strip_parts), rows.size() / kLeastSharedRows));
    block.team->for_each(strip_parts * row_parts, [&](Index index, int) {
      kernels_.matmul(op, rows.part(index % row_parts, row_parts),
                      strips.part(index / row_parts, strip_parts));
    });
  }

  void run_step(const ActivateStep& step, const Block& block) const {
    const Activate op{step.activation, width_of(step.out), rows_of(step.x, block),
                      rows_of(step.gate, block), rows_of(step.out, block)};
    run_kernel(kernels_.activate, op, block);
  }

  void run_step(const AddNormStep& step, const Block& block) const {
    const AddNorm op{.norm = step.norm,
                     .eps = step.eps,
                     .offset = step.offset,
                     .width = width_of(step.total),
                     .x = rows_of(step.x, block),
                     .residual = rows_of(step.residual, block),
                     .scale = vector(step.scale),
                     .weight = vector(step.weight),
                     .bias = vector(step.bias),
                     .total = rows_of(step.total, block),
                     .normed = rows_of(step.normed, block)};
    run_kernel(kernels_.add_norm, op, block);
  }

  void run_step(const RotateStep& step, const Block& block) const {
    const Rows<const float> table = call_.rotary.from(block.rows.begin, step.table * step.head_dim);
    const HeadNorms norms{step.query_heads, vector(step.query_weight), vector(step.key_weight),
                          step.eps, step.offset};
    const Rotate op{step.heads, step.head_dim, norms, table, rows_of(step.x, block)};
    run_kernel(kernels_.rotate, op, block);
  }

  void run_step(const FinishLogitsStep& step, const Block& block) const {
    const FinishLogits op{.matrix = &step.packed.matrix,
                          .bias = vector(step.bias),
                          .candidates = step.candidates,
                          .weight = {vector(step.weight), step.packed.matrix.inputs},
                          .x = rows_of(step.x, block),
                          .logits = rows_of(step.logits, block)};
    run_kernel(kernels_.finish_logits, op, block, 1);
  }

  // Stages that mix rows.

  void run_stage(const SelectStep& step, Team&) const {
    const Rows<float> x = rows_of(step.x), out = rows_of(step.out);
    for (Index row = 0; row < call_.rows_of(Axis::selected); ++row)
      std::memcpy(out[row], x[call_.selected[row]], width_of(step.out) * sizeof(float));
  }

  const Keys& keys_of(const AttendStep& step) const {
    return step.cross ? call_.memory : call_.own;
  }

  Scoring scoring_of(const AttendStep& step) const {
    const Index window = step.window == kAbsent ? kUnlimited : step.window;
    return {.scale = step.scale,
            .behind = window,
            .ahead = call_.causal && !step.cross ? 0 : window,
            .distances = step.position_bias ? call_.distances : Rows<const float>{},
            .reach = call_.distances.stride / 2};
  }

  void run_stage(const AttendStep& step, Team& team) const {
    if (call_.rows_of(Axis::tokens) == 0) return;
    if (step.cache != kAbsent) return attend_cached(step, team);
    // A task is one head of one sequence, or part of its queries if there are few such heads.
    const Index heads = call_.sequences * step.heads.keys;
    const Index most_parts = threads_ == 1 ? 1 : ceil_div(threads_ * kTasksPerThread, heads);
    const Keys& all_keys = keys_of(step);
    team.for_each(heads * most_parts, [&](Index index, int thread) {
      const Index head = index / most_parts, part = index % most_parts;
      const Range queries = sequence_of(call_.own, head / step.heads.keys);
      const Range keys = sequence_of(all_keys, head / step.heads.keys);
      const Index parts = std::min(most_parts, ceil_div(queries.size(), kLeastSharedQueries));
      if (part >= parts) return;
      const Attention op{.heads = step.heads,
                         .scoring = scoring_of(step),
                         .key_count = keys.size(),
                         .padding = all_keys.padding ? all_keys.padding + keys.begin : nullptr,
                         .q = rows_of(step.q, queries.begin),
                         .k = rows_of(step.k, keys.begin),
                         .v = rows_of(step.v, keys.begin),
                         .out = rows_of(step.out, queries.begin),
                         .disentangled = {step.disentangled, rows_of(step.position_queries),
                                          rows_of(step.position_keys), call_.buckets,
                                          call_.buckets_reach}};
      kernels_.attend(op, head % step.heads.keys, Range{0, queries.size()}.part(part, parts),
                      thread_scratch(thread));
    });
  }

  // A decoding step's attention. A sequence's beams share the memory's keys, and not their own.

  Index queries_per_cache(const AttendStep& step) const {
    return step.cross && call_.sequences > 0 ? call_.rows_of(Axis::tokens) / call_.sequences : 1;
  }

  Index cached_keys(const AttendStep& step) const {
    return step.cross ? call_.caches[step.cache].positions : call_.step + 1;
  }

  void attend_cached(const AttendStep& step, Team& team) const {
    const Index rows = call_.rows_of(Axis::tokens), queries = queries_per_cache(step);
    const Index width = step.heads.keys * step.heads.dim;
    const Index positions = call_.caches[step.cache].positions;
    const Rows<float> cache{call_.caches[step.cache].data, 2 * width};
    for (Index row = 0; row < rows && !step.cross; ++row) {
      float* slot = cache[row * positions + call_.step];
      std::memcpy(slot, rows_of(step.k)[row], width * sizeof(float));
      std::memcpy(slot + width, rows_of(step.v)[row], width * sizeof(float));
    }
    if (float* kept = call_.caches[step.cache].queries) {
      const Index size = step.heads.queries * step.heads.dim;
      for (Index row = 0; row < rows; ++row)
        std::copy_n(rows_of(step.q)[row], size,
                    kept + (row * call_.origins.stride + call_.step) * size);
    }
    // Heads are divided only as far as the threads need it, since whole rows stream best.
    const Index parts = std::min(step.heads.keys, ceil_div(threads_, rows / queries));
    team.for_each(rows / queries * parts, [&](Index index, int thread) {
      const Index owner = index / parts, first = step.cross ? owner * positions : 0;
      const uint8_t* padding = keys_of(step).padding;
      const Attention op{.heads = step.heads,
                         .scoring = scoring_of(step),
                         .key_count = cached_keys(step),
                         .padding = padding ? padding + first : nullptr,
                         .q = rows_of(step.q, owner * queries),
                         .k = cache.from(first),
                         .v = cache.from(first, width),
                         .out = rows_of(step.out, owner * queries)};
      const CacheLookup lookup{step.cross ? nullptr : call_.origins[owner], owner, positions,
                               call_.step};
      kernels_.attend_cached(op, lookup, Range{0, step.heads.keys}.part(index % parts, parts),
                             queries, thread_scratch(thread));
    });
  }

  const Program& program_;
  const Kernels& kernels_;
  const Call& call_;
  const Index threads_;
  const Index block_rows_;  // of all threads together
  const Index most_groups_ = most_groups();
  const std::vector<Index> sizes_;
  const Scratch scratch_;
  const std::vector<std::byte*> arrays_;
};

}  // namespace

void run(const Program& program, const Call& call) {
  const Run stages(program, call);
  Team::run(call.threads, std::cref(stages));
}

std::vector<PackedMatrix> pack(const Kernels& kernels, std::vector<Matrix> matrices,
                               const std::vector<Linear>& linears, Threads threads) {
  std::vector<Index> sizes;
  for (Matrix& matrix : matrices) {
    matrix.strip_bytes = kernels.strip_bytes(matrix);
    sizes.push_back(matrix.strips() * matrix.strip_bytes);
  }
  const auto pages = std::make_shared<Pages>(Pages::size_for(sizes));
  const std::vector<std::byte*> starts = pages->divide(sizes);
  std::vector<PackedMatrix> packed;
  Team::run(threads, [&](Team& team) {
    for (size_t i = 0; i < matrices.size(); ++i) {
      Matrix& matrix = matrices[i];
      matrix.data = starts[i];
      team.for_each(matrix.strips(),
                    [&](Index strip, int) { kernels.pack(matrix, linears[i], strip); });
      packed.push_back({matrix, pages});
    }
  });
  return packed;
}

}  // namespace fastformer
