// A plan as the native engine runs it: steps over numbered buffers.
//
// fastformer/native/steps.py has the same records, and fastformer/native checks all that they and a
// call refer to. Nothing is checked again here.
#pragma once

#include <functional>
#include <memory>
#include <variant>
#include <vector>

#include "kernels.h"
#include "memory.h"
#include "team.h"

namespace fastformer {

constexpr int kAbsent = -1;  // in place of the number of a buffer or a vector

// What a buffer has one row for.
enum class Axis { tokens, memory, selected };

enum class Storage {
  given,  // a tensor of the caller's
  whole,  // scratch for all rows
  block,  // scratch for the rows that a thread is working on, which no later stage reads
};

struct Buffer {
  Index width;
  Axis axis;
  Storage storage;
};

// A buffer's columns from `column` on.
struct Operand {
  int buffer;
  Index column;
};

struct PackedMatrix {
  Matrix matrix;
  std::shared_ptr<Pages> pages;
};

struct MatmulStep {
  PackedMatrix packed;
  Activation activation;
  Operand x, out;
};

struct ActivateStep {
  Activation activation;
  Operand x, gate, out;
};

struct AddNormStep {
  Norm norm;
  float eps, offset;
  int scale, weight, bias;  // among the call's vectors
  Operand x, residual, total, normed;
};

struct RotateStep {
  Index table, heads, head_dim, query_heads;
  int query_weight, key_weight;  // of the heads' norms, among the call's vectors
  float eps, offset;
  Operand x;
};

struct FinishLogitsStep {
  PackedMatrix packed;
  int bias, weight;  // among the call's vectors
  Index candidates;
  Operand x, logits;
};

struct AttendStep {
  Heads heads;
  float scale;
  Index window;  // or kAbsent
  bool cross, position_bias;
  int cache;  // among the call's caches in a decoding step, and else kAbsent
  Operand q, k, v, out;
  bool disentangled;
  Operand position_queries, position_keys;
};

struct SelectStep {
  Operand x, out;
};

// A step in which each row depends on that row alone.
using RowStep = std::variant<MatmulStep, ActivateStep, AddNormStep, RotateStep, FinishLogitsStep>;

// Row-wise steps that follow each other, such as all from one attention to the next.
struct RowStage {
  Axis axis;
  std::vector<RowStep> steps;
};

using Stage = std::variant<RowStage, AttendStep, SelectStep>;

struct Program {
  const Kernels* kernels;
  std::vector<Buffer> buffers;
  std::vector<Stage> stages;
};

// The keys of self-attention or of cross-attention. Sequence i has rows starts[i] to starts[i + 1].
struct Keys {
  const int32_t* starts;
  const uint8_t* padding;  // or null
};

// One attention's keys and values in a decoding step, as (rows or sequences, positions, 2, width).
struct Cache {
  float* data;
  Index positions;
  float* queries;  // or null: (rows, the origins' positions, width), which takes each step's
};

struct Call {
  Index rows[3];              // by Axis
  std::vector<float*> given;  // by buffer; contiguous
  std::vector<const float*> vectors;
  Index sequences;
  Keys own, memory;
  bool causal;
  Rows<const float> distances;  // [head][2 * reach + 1]
  Rows<const float> rotary;     // [token][table * head_dim + channel]
  const int32_t* buckets;       // [buckets_reach + key - query]: a row of the memory
  Index buckets_reach;
  const int64_t* selected;

  // For a decoding step.
  std::vector<Cache> caches;
  Rows<const int32_t> origins;  // the row of a cache that holds [row][position]
  Index step;

  Threads threads;
  std::function<void()> between_stages;  // runs on the caller's thread, and may throw

  Index rows_of(Axis axis) const { return rows[int(axis)]; }
};

void run(const Program& program, const Call& call);

// Fills in the `data` and `strip_bytes` of each matrix. They share their pages, so that even small
// matrices lie on huge ones.
std::vector<PackedMatrix> pack(const Kernels& kernels, std::vector<Matrix> matrices,
                               const std::vector<Linear>& linears, Threads threads);

}  // namespace fastformer
