// The recurrence of one Mamba-2 head.
#pragma once

#include "isa/unroll.h"
#include "isa/vectors.h"

namespace hotcold {
namespace {

// One token and one strip of `Vectors` * 8 columns, from column `first`. Each cell is read for the
// output as soon as it is updated.
template <int Vectors>
inline void scan_strip(const MambaToken& token, int rows, int first, const float* source,
                       float* target) {
    constexpr int kColumns = 8 * Vectors;
    const float *const key = token.key, *const query = token.query;
    const F32 decay = splat(token.decay);
    F32 values[Vectors], sums[Vectors];
    for (int v = 0; v < Vectors; ++v) {
        values[v] = load(token.value + first + 8 * v);
        sums[v] = load(token.out + first + 8 * v);
    }
    const auto update = [&](int r) {
        const F32 k = splat(key[r]), q = splat(query[r]);
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) {
            const int at = r * kColumns + 8 * v;
            const F32 cell = mul_add(k, values[v], decay * load(source + at));
            store(target + at, cell);
            sums[v] = mul_add(cell, q, sums[v]);
        }
    };
    if (source == target) {
        for (int r = 0; r < rows; ++r) update(r);
    } else {  // both are in memory
        for (int r = 0; r < rows; ++r) {
            for (int at = r * kColumns; at < (r + 1) * kColumns; at += 16) {
                __builtin_prefetch(source + at + 512);
                __builtin_prefetch(target + at + 512, 1);
            }
            update(r);
        }
    }
    for (int v = 0; v < Vectors; ++v) store(token.out + first + 8 * v, sums[v]);
}

// A strip of 128 rows takes 16 KB, and stays in the first cache for all the tokens.
void mamba_scan(const MambaToken* tokens, int count, int rows, int columns, const float* source,
                float* target) {
    in_tiles<4>(columns / 8, [&](int vector, auto vectors) {
        const size_t strip = size_t(8) * vector * rows;
        for (int t = 0; t < count; ++t)
            scan_strip<vectors>(tokens[t], rows, 8 * vector, (t ? target : source) + strip,
                                target + strip);
    });
}

}  // namespace
}  // namespace hotcold
