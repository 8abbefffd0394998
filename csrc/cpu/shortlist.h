// From a search step's logits to each row's best continuations, in a few passes that stay in cache.
//
// fastformer/reference/search.py has the same rules. fastformer/native/shortlist.py fills this in.
#pragma once

#include "kernels.h"

namespace fastformer {

// Whisper's rules. The tokens from `first` on are times, and the one before them is banned.
struct Timestamps {
  Index first;  // or 0 if there are no such rules
  Index text_end, last_initial;
  bool by_total;
};

struct Shortlist {
  Index vocab_size;
  Index count;  // of each row's candidates: 1 to kMostCandidates
  Index beams;
  Rows<const float> logits;
  const uint8_t* flags;  // a token is banned if it has any of the bits of `barred`
  int barred;
  Timestamps timestamps;
  Rows<const int64_t> tokens;  // each row's new ones
  Index made;                  // how many those are
  const float* scores;         // each row's so far
  // The results, best first. A row with too few allowed tokens ends in token 0 at -inf.
  Rows<float> values;     // the row's score plus the token's log-probability
  Rows<int64_t> indices;  // beam * vocab_size + token
  Rows<float> logprobs;   // or null: the log-probability among the allowed tokens
};

}  // namespace fastformer
