// What n-gram embeddings add to the residual. backends/reference_ngram.py is the specification.
#pragma once

#include "recurrence.h"

namespace hotcold {

struct NGram {
    int streams, width;
    Convolution convolution;  // whose taps lie `dilation` tokens apart
    int dilation;
    const float *key_norm, *query_norm, *convolution_norm;  // (streams, width)
    float eps;

    int values() const { return streams * width; }
    int inputs() const { return values() + width; }  // each stream's key, and the one value
    int rates() const { return values(); }           // the residual takes their place
    // A snapshot has the convolution's inputs for so many tokens, the oldest first.
    size_t history() const { return size_t(convolution.taps - 1) * dilation; }
    size_t snapshot_floats() const { return history() * values(); }
};

// As `recur` in delta.h. x is (tokens, inputs), and the residual and out are (tokens, values).
void recur(Cpu& cpu, const NGram& ngram, const float* x, const float* residual, int tokens,
           const float* before, float* after, float* out);

}  // namespace hotcold
