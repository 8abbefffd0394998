// Which of the compiled instruction sets this CPU can run.
#pragma once

#include <vector>

#include "kernels.h"

namespace fastformer {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
};

// The fastest comes first, and the baseline last.
std::vector<InstructionSet> usable_instruction_sets();

}  // namespace fastformer
