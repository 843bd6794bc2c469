// AVX2: four rows of nibbles times one token.
#pragma once

#include "isa/avx2.h"

namespace hotcold {
namespace {

void nibble_dot(const uint8_t* const* rows, int columns, const Operand& x, float* out) {
    const int bytes = columns / 2;
    Ints wide[4] = {};
    for (int at = 0; at < bytes; at += 32) {
        if (at % 64 == 0) fetch_ahead(rows, at, bytes);
        const Group &first = x.groups[at / 16], &second = x.groups[at / 16 + 1];
        const Ints values[2] = {load_ints(first.values), load_ints(second.values)};
        const Ints scales[2] = {_mm256_set1_epi16(first.scale), _mm256_set1_epi16(second.scale)};
        for (int r = 0; r < 4; ++r) {
            const Ints both = load_ints(rows[r] + at), halves[2] = {low(both), high(both)};
            for (int h = 0; h < 2; ++h) {
                const Ints narrow = _mm256_maddubs_epi16(halves[h], values[h]);
                wide[r] = _mm256_add_epi32(wide[r], _mm256_madd_epi16(narrow, scales[h]));
            }
        }
    }
    uint32_t lanes[8];  // sums of nibbles from 0 to 15 may wrap; the centred ones cannot
    store_ints(lanes, _mm256_hadd_epi32(_mm256_hadd_epi32(wide[0], wide[1]),
                                        _mm256_hadd_epi32(wide[2], wide[3])));
    for (int r = 0; r < 4; ++r)
        out[r] = float(int32_t(lanes[r] + lanes[r + 4] - 8 * uint32_t(x.total)));
}

// Adds Q4_0 blocks to the sums, two at a time, one in each half of a register. Returns how many.
inline int add_blocks(const uint8_t* const* rows, int blocks, const Operand& x, uint32_t* sums) {
    const Ints scale_twice = _mm256_set1_epi32(0x01000100);
    // A load from a block's start has its scale in word 0, and the next block's in word 9.
    const Ints four_scales = _mm256_setr_epi64x(0x0D0C090805040100, 0, 0x0F0E0B0A07060302, 0);
    const auto merge32 = [](Ints a, Ints b) {
        return _mm256_add_epi16(_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
    };
    Ints total = {};
    int b = 0;
    for (; b + 2 <= blocks; b += 2) {
        const int at = 18 * b;
        fetch_ahead(rows, at, 18 * blocks);
        const Group &first = x.groups[b], &second = x.groups[b + 1];
        const Ints front = load_pair(first.values, second.values);
        const Ints back = load_pair(first.values + 16, second.values + 16);
        Ints narrow[4], heads[4];
        for (int r = 0; r < 4; ++r) {
            const Ints both = load_pair(rows[r] + at + 2, rows[r] + at + 20);
            narrow[r] = add_products(_mm256_maddubs_epi16(low(both), front), high(both), back);
            heads[r] = load_ints(rows[r] + at);
        }
        // Down to two int16 sums for each row and block.
        const Ints left = merge32(narrow[0], narrow[1]), right = merge32(narrow[2], narrow[3]);
        const Ints halves = _mm256_add_epi16(_mm256_unpacklo_epi64(left, right),
                                             _mm256_unpackhi_epi64(left, right));
        int32_t tails[2];  // each group's scale, then its start
        memcpy(tails, &first.scale, 4), memcpy(tails + 1, &second.scale, 4);
        const Ints tail =
            _mm256_blend_epi32(_mm256_set1_epi32(tails[0]), _mm256_set1_epi32(tails[1]), 0xF0);
        const Ints scale = _mm256_shuffle_epi8(tail, scale_twice);
        const Ints sum = _mm256_add_epi32(_mm256_madd_epi16(halves, scale),
                                          _mm256_madd_epi16(_mm256_srli_epi32(tail, 16), scale));
        const Ints words = _mm256_unpacklo_epi64(_mm256_unpacklo_epi32(heads[0], heads[1]),
                                                 _mm256_unpacklo_epi32(heads[2], heads[3]));
        const Ints packed = _mm256_permute4x64_epi64(_mm256_shuffle_epi8(words, four_scales), 0x08);
        const F32 factors = _mm256_cvtph_ps(_mm256_castsi256_si128(packed)) * x.inverse_top;
        total = _mm256_add_epi32(total, scaled(sum, factors));
    }
    uint32_t lanes[8];
    store_ints(lanes, total);
    for (int r = 0; r < 4; ++r) sums[r] += lanes[r] + lanes[r + 4];
    return b;
}

}  // namespace
}  // namespace hotcold
