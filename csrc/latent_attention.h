// Attention whose heads share one cached vector. parts/latent_attention.py describes it.
#pragma once

#include "scattered_attention.h"

namespace hotcold {

// A matrix for each head, one after another. A row has the latent's size, and cells as in
// `Scattered`.
struct HeadRows {
    const uint8_t* data;
    bool bytes;
    size_t row_bytes;
    int count;  // of one head
};

struct Latent {
    int heads, rank;
    int rotary;                // the size of the part of a query or key that rotates
    const float* frequencies;  // (rotary / 2)
    HeadRows keys, values;

    // A position has its latent, and then its rotary key.
    size_t position_bytes(const Cache& cache) const {
        return cache.head_bytes(rank) + cache.head_bytes(rotary);
    }
};

// Where one of a step's tokens belongs.
struct Cached {
    Cache cache;
    int position;
};

// Causal attention for the tokens of any sequences, which it caches. `queries` has each head's
// still part and then its rotary part, and `latents` each token's latent and then its rotary key.
void latent_attention(Cpu& cpu, const Latent& shape, Values queries, Values latents,
                      const std::vector<Cached>& tokens, float* out);

}  // namespace hotcold
