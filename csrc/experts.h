// Mixtures of experts: the router, and the sum of the experts that it picks.
#pragma once

#include <array>

#include "operators.h"

namespace hotcold {

struct Router {
    const Rows* rows;         // one an expert
    const float* preference;  // (experts): added to scores to pick, but not to weigh; may be null
    int picks;
    bool sigmoid;  // and not a softmax over all experts
    bool renormalize;
    float scale;
    const float* bias;                // (experts): of the logits; may be null
    int groups = 1, kept_groups = 1;  // of neighbouring experts; picks are in the best groups
};

// Fills `experts` and `weights`, each (tokens, picks), with each token's favourite first.
void route(Cpu& cpu, const Router& router, const float* x, int tokens, int32_t* experts,
           float* weights);

struct Picks {
    const int32_t* experts;  // (tokens, count); -1 leaves a pick out
    const float* weights;
    int count;
};

// One of an expert's two matrices.
struct ExpertSite {
    const Rows* rows;
    Selector selector;  // without its thresholds
    const float* bias;
};

struct ExpertCutoff {
    float threshold, fine;  // for an expert of weight 1
};

// A layer's experts, which have one shape.
struct Experts {
    // Gate and up, then down. The rows are null while an expert is not in memory.
    std::vector<std::array<ExpertSite, 2>> each;
    int width;
    int halves;  // the outputs of gate and up together
    Gates gates;
};

// out (tokens, width) = or += the sum of each token's picks, each times its weight, in their
// order. The cutoffs apply to the tokens that `sparse` flags. out may be x. Throws before it
// writes anything if a pick is not in memory.
void mix(Cpu& cpu, const Experts& experts, const std::array<ExpertCutoff, 2>& cutoffs,
         const float* x, int tokens, const Picks& picks, const bool* sparse, bool add, float* out);

}  // namespace hotcold
