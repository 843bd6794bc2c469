// Attention over the groups of positions that an index chooses. parts/common/specs.py describes it.
#pragma once

#include "scattered_attention.h"

namespace hotcold {

struct Indexed {
    int queries, keys, size;   // of attention's heads
    const float* frequencies;  // (size / 2)
    int index_heads, index_size;
    int pairs;          // that rotate in an index head, by the first of the frequencies
    int group, groups;  // positions in a group, at most kSegment, and the groups that are chosen
    const float* key_norm;  // (index_size)
    float eps;

    // A page has each key head's positions, a key and a value for each. Then, always in float16,
    // come each position's index key, and the pooled key of each group that ends on the page.
    size_t head_stride(const Cache& cache) const { return 2 * kPage * cache.head_bytes(size); }
    size_t page_bytes(const Cache& cache) const {
        return keys * head_stride(cache) + size_t(kPage + ceil_div(kPage, group)) * 2 * index_size;
    }
};

// As `attention`. `index` has each token's index queries, after their norm, and its index key.
void indexed_attention(Cpu& cpu, const Indexed& shape, const float* qkv, const float* index,
                       int tokens, int start, const Cache& cache, float* out);

}  // namespace hotcold
