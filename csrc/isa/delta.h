// The gated delta rule.
#pragma once

#include "isa/unroll.h"
#include "isa/vectors.h"

namespace hotcold {
namespace {

float inner_product(const float* a, const float* b, int size) {
    F32 sums = splat(0);
    for (int i = 0; i < size; i += 8) sums = mul_add(load(a + i), load(b + i), sums);
    return sum_lanes(sums);
}

// One token and one strip of `Vectors` * 8 columns, from column `first`. The query reads the old
// matrix in the same pass as the key, and then gets the correction through `overlap`.
template <int Vectors>
inline void update_strip(const DeltaToken& token, int rows, int first, const float* source,
                         float* target) {
    constexpr int kColumns = 8 * Vectors;
    const float *const key = token.key, *const query = token.query;
    F32 by_key[Vectors], by_query[Vectors];
    for (int v = 0; v < Vectors; ++v) by_key[v] = by_query[v] = splat(0);
    const auto read = [&](int r) {
        const F32 k = splat(key[r]), q = splat(query[r]);
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) {
            const F32 cell = load(source + r * kColumns + 8 * v);
            by_key[v] = mul_add(cell, k, by_key[v]);
            by_query[v] = mul_add(cell, q, by_query[v]);
        }
    };
    if (source == target) {
        for (int r = 0; r < rows; ++r) read(r);
    } else {  // both are in memory, and the target's lines can arrive while the source's do
        for (int r = 0; r < rows; ++r) {
            for (int at = r * kColumns; at < (r + 1) * kColumns; at += 16) {
                __builtin_prefetch(source + at + 512);
                __builtin_prefetch(target + at, 1);
            }
            read(r);
        }
    }

    const F32 decay = splat(token.decay);
    F32 correction[Vectors];
    for (int v = 0; v < Vectors; ++v) {
        const int at = first + 8 * v;
        correction[v] = (load(token.value + at) - decay * by_key[v]) * splat(token.strength);
        store(token.out + at, mul_add(correction[v], splat(token.overlap), decay * by_query[v]));
    }
    for (int r = 0; r < rows; ++r) {
        const F32 k = splat(key[r]);
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) {
            const int at = r * kColumns + 8 * v;
            store(target + at, mul_add(k, correction[v], decay * load(source + at)));
        }
    }
}

// A strip of 128 rows takes 16 KB, and stays in the first cache for all the tokens.
void delta_rule(const DeltaToken* tokens, int count, int rows, int columns, const float* source,
                float* target) {
    in_tiles<4>(columns / 8, [&](int vector, auto vectors) {
        const size_t strip = size_t(8) * vector * rows;
        for (int t = 0; t < count; ++t)
            update_strip<vectors>(tokens[t], rows, 8 * vector, (t ? target : source) + strip,
                                  target + strip);
    });
}

}  // namespace
}  // namespace hotcold
