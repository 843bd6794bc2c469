// AVX2: products with a source's float matrix, in 16-bit integers, of which a vector multiplies
// twice as many as of floats.
#pragma once

#include <cfloat>

#include "isa/avx2.h"

namespace hotcold {
namespace {

// Two vectors of this length have a product that fits an int32, even once they are rounded.
constexpr float kLongest = 46300;

float narrow_span(const float* x, int size, int16_t* out) {
    const int padded = (size + 15) / 16 * 16;
    float whole[kSourceSpan];
    if (padded != size) {
        memset(whole + padded - 16, 0, 16 * sizeof(float));
        x = static_cast<const float*>(memcpy(whole, x, size * sizeof(float)));
    }
    F32 peaks[2] = {}, sums[2] = {};
    for (int i = 0; i < padded; i += 16)
        for (int v = 0; v < 2; ++v) {
            const F32 values = load(x + i + 8 * v);
            peaks[v] = _mm256_max_ps(peaks[v], _mm256_andnot_ps(splat(-0.0f), values));
            sums[v] = mul_add(values, values, sums[v]);
        }
    const F32 most = _mm256_max_ps(peaks[0], peaks[1]), total = sums[0] + sums[1];
    float peak = 0, squares = 0;
    for (int i = 0; i < 8; ++i) peak = most[i] > peak ? most[i] : peak, squares += total[i];
    if (squares != squares || peak > FLT_MAX || peak < 1e-30f) {
        memset(out, 0, padded * sizeof(int16_t));
        return squares == 0 ? 0 : __builtin_nanf("");
    }
    // Where the squares are out of a float's range, the length is at most that of equal values.
    const bool in_range = peak > 1e-15f && squares <= FLT_MAX;
    const float by_length = in_range ? __builtin_sqrtf(squares) / kLongest
                                     : peak * (__builtin_sqrtf(float(size)) / kLongest);
    const float step = by_length > peak / 32767 ? by_length : peak / 32767;
    const F32 inverse = splat(1 / step);
    for (int i = 0; i < padded; i += 16) {
        const Ints both = _mm256_packs_epi32(_mm256_cvtps_epi32(load(x + i) * inverse),
                                             _mm256_cvtps_epi32(load(x + i + 8) * inverse));
        store_ints(out + i, _mm256_permute4x64_epi64(both, 0xD8));
    }
    return step;
}

// In assembly, since GCC copies the sums from register to register.
inline void add_in_place(Ints& sums, Ints more) {
    asm("vpaddd %1, %0, %0" : "+x"(sums) : "x"(more));
}

// Twelve sums stay in registers.
void multiply_spans(const int16_t* rows, const float* row_steps, const SourcePanel& panel, int size,
                    float* sums) {
    Ints held[kSourceRows][2] = {};
#pragma GCC unroll 2
    for (int p = 0; p < (size + 1) / 2; ++p) {
        const Ints tokens[2] = {load_ints(panel.pairs[p]), load_ints(panel.pairs[p] + 8)};
        each_of<kSourceRows>([&](auto r) __attribute__((always_inline)) {
            int32_t pair;
            memcpy(&pair, rows + r * kSourceSpan + 2 * p, sizeof pair);
            const Ints weights = _mm256_set1_epi32(pair);
            each_of<2>([&](auto v) __attribute__((always_inline)) {
                add_in_place(held[r][v], _mm256_madd_epi16(weights, tokens[v]));
            });
        });
    }
    each_of<2 * kSourceRows>([&](auto i) __attribute__((always_inline)) {
        const F32 scaled = _mm256_cvtepi32_ps(held[i / 2][i % 2]) * load(panel.steps + i % 2 * 8);
        store(sums + 8 * i, mul_add(scaled, splat(row_steps[i / 2]), load(sums + 8 * i)));
    });
}

}  // namespace
}  // namespace hotcold
