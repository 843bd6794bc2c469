// Attention for a few queries. A query's sums run in the order of dimensions and of positions,
// whichever queries are beside it.
#pragma once

#include "isa/unroll.h"
#include "isa/vectors.h"

namespace hotcold {
namespace {

// sums[q] += factors[q][i] * (row i of `halves`) for i below `steps`; a row is `Vectors` wide.
template <int Count, int Vectors>
inline void accumulate(const float* const* factors, const uint16_t* halves, int stride, int steps,
                       ptrdiff_t ahead, float* const* sums) {
    F32 held[Count][Vectors];
    for (int q = 0; q < Count; ++q)
        for (int v = 0; v < Vectors; ++v) held[q][v] = load(sums[q] + 8 * v);
    for (int i = 0; i < steps; ++i, halves += stride) {
        __builtin_prefetch(halves + ahead);
        for (int v = 0; v < Vectors; ++v) {
            const F32 row = load_halves(halves + 8 * v);
            for (int q = 0; q < Count; ++q)
                held[q][v] = mul_add(splat(factors[q][i]), row, held[q][v]);
        }
    }
    for (int q = 0; q < Count; ++q)
        for (int v = 0; v < Vectors; ++v) store(sums[q] + 8 * v, held[q][v]);
}

// Exponentiates the scores from `first` to `length` and zeroes the rest. Returns their sum.
inline float exponentiate(float* scores, int first, int length, int padded, float cap) {
    if (cap != 0)
        for (int i = first; i < length; ++i)
            scores[i] = cap - 2 * cap / (exponential(2 * scores[i] / cap) + 1);
    for (int i = 0; i < first; ++i) scores[i] = scores[first];
    for (int i = length; i < padded; ++i) scores[i] = scores[first];
    float peaks[8], peak = scores[0];
    for (float& lane : peaks) lane = peak;
    for (int i = 0; i < padded; i += 8)
#pragma GCC unroll 1
        for (int j = 0; j < 8; ++j) peaks[j] = scores[i + j] > peaks[j] ? scores[i + j] : peaks[j];
    for (float lane : peaks) peak = lane > peak ? lane : peak;
    // The floor keeps products with values clear of subnormals, which are slow on some processors.
    for (int i = 0; i < padded; ++i) {
        const float gap = scores[i] - peak;
        scores[i] = exponential(gap < -60.0f ? -60.0f : gap);
    }
    for (int i = 0; i < first; ++i) scores[i] = 0;
    for (int i = length; i < padded; ++i) scores[i] = 0;
    F32 sums = splat(0);
    for (int i = 0; i < padded; i += 8) sums = sums + load(scores + i);
    return sum_lanes(sums);
}

void attend(const Queries& queries, const uint16_t* pages, size_t page_stride, int head_dim,
            float* scores) {
    const int behind = queries.firsts[0] / kPage * kPage;  // whole pages outside every window
    const int longest = queries.lengths[queries.count - 1] - behind;
    pages += behind / kPage * page_stride;
    const int padded = (longest + kPage - 1) / kPage * kPage;
    in_tiles<kQueries>(queries.count, [&](int, auto count) {
        float *at[count], *out[count], totals[count];
        memset(scores, 0, size_t(count) * padded * sizeof *scores);
        for (int first = 0; first < longest; first += kPage) {
            const uint16_t* keys = pages + first / kPage * page_stride;
            // After the last keys come the first values.
            const uint16_t* next =
                first + kPage < longest ? keys + page_stride : pages + kPage * head_dim;
            for (int q = 0; q < count; ++q) at[q] = scores + size_t(q) * padded + first;
            accumulate<count, kPage / 8>(queries.vectors, keys, kPage, head_dim, next - keys, at);
        }
        for (int q = 0; q < count; ++q) {
            totals[q] = exponentiate(scores + size_t(q) * padded, queries.firsts[q] - behind,
                                     queries.lengths[q] - behind, padded, queries.cap);
            memset(queries.outputs[q], 0, head_dim * sizeof(float));
        }
        for (int first = 0; first < longest; first += kPage) {
            const uint16_t* values = pages + first / kPage * page_stride + kPage * head_dim;
            const int steps = longest - first < kPage ? longest - first : kPage;
            const ptrdiff_t ahead = first + kPage < longest ? page_stride : 0;
            for (int q = 0; q < count; ++q) at[q] = scores + size_t(q) * padded + first;
            in_tiles<4>(head_dim / 8, [&](int vector, auto vectors) {
                for (int q = 0; q < count; ++q) out[q] = queries.outputs[q] + 8 * vector;
                accumulate<count, vectors>(at, values + 8 * vector, head_dim, steps, ahead, out);
            });
        }
        for (int q = 0; q < count; ++q) {
            const float inverse = 1.0f / totals[q];
            for (int i = 0; i < head_dim; ++i) queries.outputs[q][i] *= inverse;
        }
    });
}

}  // namespace
}  // namespace hotcold
