// Mamba-2, between its two projections. backends/reference_mamba.py is the specification.
#pragma once

#include "recurrence.h"

namespace hotcold {

struct Mamba {
    int heads, head_dim, groups, state_size;
    Convolution convolution;
    const float *step_bias, *decay_scale, *skip;  // (heads)
    const float* norm;                            // (values); each group's are normalized apart
    float eps;
    float least_step, most_step;

    int values() const { return heads * head_dim; }
    int keys() const { return groups * state_size; }
    int channels() const { return values() + 2 * keys(); }  // values, keys (B) and queries (C)
    int inputs() const { return channels() + values(); }    // and then the gates
    int rates() const { return heads; }
    // A snapshot has each head's matrix, in the kernels' order, and then the convolution's history.
    size_t matrix_floats() const { return size_t(values()) * state_size; }
    size_t snapshot_floats() const { return matrix_floats() + convolution.history_floats(); }
};

// Runs some tokens of one sequence from the snapshot `before`, which is null at its start, and
// writes the snapshot `after`. x is (tokens, channels + values), rates (tokens, heads), and out
// (tokens, values). Tokens go one at a time, so no bit depends on where calls divide them.
void recur(Cpu& cpu, const Mamba& mamba, const float* x, const float* rates, int tokens,
           const float* before, float* after, float* out);

}  // namespace hotcold
