// Gated DeltaNet, between its two projections. backends/reference_delta.py is the specification.
#pragma once

#include "recurrence.h"

namespace hotcold {

struct Delta {
    int key_heads, value_heads, key_dim, value_dim;
    Convolution convolution;
    const float *decay_bias, *decay_scale;  // (value_heads)
    Norm norm;                              // of each head's output
    bool sigmoid_gates = false;             // in place of SiLU

    int keys() const { return key_heads * key_dim; }
    int values() const { return value_heads * value_dim; }
    int channels() const { return 2 * keys() + values(); }  // queries, keys and values
    int inputs() const { return channels() + values(); }    // and then the gates
    int rates() const { return 2 * value_heads; }
    // A snapshot has each value head's matrix, in the kernels' order, and then the convolution's
    // history.
    size_t matrix_floats() const { return size_t(values()) * key_dim; }
    size_t snapshot_floats() const { return matrix_floats() + convolution.history_floats(); }
};

// Runs some tokens of one sequence from the snapshot `before`, which is null at its start, and
// writes the snapshot `after`. x is (tokens, channels + values), rates (tokens, 2 * value_heads),
// and out (tokens, values). Tokens go one at a time, so no bit depends on where calls divide them.
void recur(Cpu& cpu, const Delta& delta, const float* x, const float* rates, int tokens,
           const float* before, float* after, float* out);

}  // namespace hotcold
