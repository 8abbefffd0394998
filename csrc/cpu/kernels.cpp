// The table of one instruction set's kernels. vectors.h says how this file is compiled.
#include "kernels.h"

#include "activations.h"
#include "attention.h"
#include "cached_attention.h"
#include "logits.h"
#include "matmul.h"
#include "norm.h"
#include "rotary.h"
#include "rules.h"

namespace fastformer::FASTFORMER_ISA {

// It is filled in by the compiler, so loading the extension runs no instruction of this set.
extern constinit const Kernels kKernels = {
    .strip_bytes = strip_bytes,
    .pack = pack,
    .quantize = quantize,
    .matmul = matmul,
    .activate = activate,
    .add_norm = add_norm,
    .rotate = rotate,
    .finish_logits = finish_logits,
    .attention_scratch = attention_scratch,
    .attend = attend,
    .cached_attention_scratch = cached_attention_scratch,
    .attend_cached = attend_cached,
    .shortlist = shortlist,
};

}  // namespace fastformer::FASTFORMER_ISA
