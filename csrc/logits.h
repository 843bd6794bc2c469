// The last operator of a step.
#pragma once

#include "operators.h"

namespace hotcold {

// Caps `logits`, (tokens, size), at cap * tanh(logit / cap) unless `cap` is 0. Then fills in
// `candidates`, (tokens, count): the places of each token's greatest, in rising order. Of equals
// the first wins. A token with a logit that is not finite gets -1 for all.
void finish_logits(Cpu& cpu, float* logits, int size, int tokens, float cap, int count,
                   int32_t* candidates);

}  // namespace hotcold
