// The usual layer as one call.
#pragma once

#include "experts.h"
#include "operators.h"

namespace hotcold {

// Attention and then a thresholded FFN or experts, each after a norm and added to the residual.
struct Layer {
    Norm norms[4];  // before attention and the FFN; then, unless their size is 0, of queries and
                    // keys
    struct {
        const Rows* rows;
        Selector selector;
        const float* bias;
    } sites[4];  // QKV, attention output, gate and up, down
    Heads heads;
    Gates gates;
    const Router* router;  // unless these are null, they take the place of the last two sites
    const Experts* experts;
    std::array<ExpertCutoff, 2> expert_cutoffs;
    int32_t* picked;  // (picks): each call leaves its first token's experts here
};

// Updates `hidden`, (tokens, width), for one sequence's tokens from `position` on, with the same
// bits as the operators called one by one. `sparse` has a flag for each token.
void run_layer(Cpu& cpu, const Layer& layer, float* hidden, int tokens, const bool* sparse,
               int position, const Cache& cache);

}  // namespace hotcold
