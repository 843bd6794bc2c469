// AVX2: what mxfp4.h needs. Codes are 12 too large, because vpmaddubsw wants them unsigned.
#pragma once

#include <immintrin.h>

#include "kernels.h"

namespace hotcold {
namespace {

using Codes = __m256i;
using Shorts = __m256i;

inline void decode_pairs(const uint8_t* first, const uint8_t* second, Codes out[4]) {
    const __m256i table = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0));
    const __m256i a = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(first));
    const __m256i b = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(second));
    const __m256i pairs[2] = {_mm256_unpacklo_epi8(a, b), _mm256_unpackhi_epi8(a, b)};
    for (int v = 0; v < 4; ++v) {
        const __m256i nibbles = v < 2 ? pairs[v] : _mm256_srli_epi16(pairs[v - 2], 4);
        out[v] = _mm256_shuffle_epi8(table, _mm256_and_si256(nibbles, _mm256_set1_epi8(15)));
    }
}

inline Shorts start_shorts(int start) { return _mm256_set1_epi16(int16_t(start / 8 * 12)); }

inline Shorts add_pairs(Shorts sums, Codes codes, int32_t twin) {
    sums = _mm256_add_epi16(sums, _mm256_maddubs_epi16(codes, _mm256_set1_epi32(twin)));
    asm("" : "+x"(sums));  // stops the compiler from regrouping sums, which spills them
    return sums;
}

// Unpacking works within 128-bit lanes, so a vector has two runs of 8 columns, 16 apart.
inline void add_shifted(Shorts narrow, int v, int scale, const uint8_t* shifts, int32_t* sums) {
    const __m128i runs[2] = {_mm256_castsi256_si128(narrow), _mm256_extracti128_si256(narrow, 1)};
    for (int i = 0; i < 2; ++i) {
        const int c = 32 * (v / 2) + 8 * (v % 2) + 16 * i;
        const __m256i products =
            _mm256_madd_epi16(_mm256_cvtepu16_epi32(runs[i]), _mm256_set1_epi32(scale));
        const __m256i by =
            _mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(shifts + c)));
        __m256i* target = reinterpret_cast<__m256i*>(sums + c);
        _mm256_storeu_si256(
            target, _mm256_add_epi32(_mm256_loadu_si256(target), _mm256_srav_epi32(products, by)));
    }
}

}  // namespace
}  // namespace hotcold
