// AVX2: what trellis_decode.h needs. AVX-512 decodes single rows the same way.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace hotcold {
namespace {

typedef uint8_t RowBytes __attribute__((vector_size(32)));

inline __m128i load_table(const uint8_t* table) {
    return _mm_loadu_si128(reinterpret_cast<const __m128i*>(table));
}

inline RowBytes look_up(const uint8_t* table, RowBytes indices) {
    const __m256i twice = _mm256_broadcastsi128_si256(load_table(table));
    return RowBytes(_mm256_shuffle_epi8(twice, __m256i(indices)));
}

// A shuffle ignores bits 4 to 6 of an index, and an average with 127 moves seven bits down by one.
// So a window slides in one instruction, where a shift and a mask are two.
inline RowBytes slide(RowBytes seven, RowBytes ones) {
    return RowBytes(_mm256_avg_epu8(__m256i(seven), __m256i(ones)));
}
inline RowBytes as_index(RowBytes seven) { return seven; }

}  // namespace
}  // namespace hotcold
