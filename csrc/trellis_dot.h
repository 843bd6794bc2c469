// Selected trellis rows times a few tokens or many. Both ways give the same bits.
#pragma once

#include "operators.h"

namespace hotcold {

// The arguments of `dot`, with its inputs rounded.
struct DotTask {
    const Rows& rows;
    const float* bias;
    int tokens;
    const bool* selected;
    const Group* groups;  // (tokens, padded / kGroup)
    const Scaling* scalings;
    float* out;
};

// Each sets the outputs of the trellis rows alone.
void trellis_dot_by_rows(Cpu& cpu, const DotTask& task);
void trellis_dot_by_panels(Cpu& cpu, const DotTask& task);

}  // namespace hotcold
