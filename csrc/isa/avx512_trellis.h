// AVX-512: what trellis_axpy.h needs. A way is a whole run of two rows, as byte pairs.
#pragma once

#include "isa/avx512.h"
#include "isa/x86_bytes.h"

namespace hotcold {
namespace {

constexpr int kWays = 2, kParts = 1;
constexpr int kBlocksAhead = 8;

typedef uint8_t WayBytes __attribute__((vector_size(64)));
using Factors = Ints;
using Narrow = Ints;

inline WayBytes look_up(const uint8_t* table, WayBytes indices) {
    return WayBytes(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load_table(table)), Ints(indices)));
}

// As in x86_bytes.h.
inline WayBytes slide(WayBytes seven, WayBytes ones) {
    return WayBytes(_mm512_avg_epu8(Ints(seven), Ints(ones)));
}
inline WayBytes as_index(WayBytes seven) { return seven; }

inline WayBytes load_way(const uint8_t* const* rows, int way, size_t at, int) {
    static constexpr uint8_t kInTurn[16] = {0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15};
    const Ints eights =
        _mm512_permutex2var_epi64(_mm512_castsi256_si512(load_32(rows[2 * way] + at)),
                                  _mm512_set_epi64(11, 3, 10, 2, 9, 1, 8, 0),
                                  _mm512_castsi256_si512(load_32(rows[2 * way + 1] + at)));
    return WayBytes(_mm512_shuffle_epi8(eights, _mm512_broadcast_i32x4(load_table(kInTurn))));
}

inline Factors factors_of(const int8_t* values, int way) {
    int16_t pair;
    memcpy(&pair, values + 2 * way, sizeof pair);
    return _mm512_set1_epi16(pair);
}

inline Narrow add_way(Narrow sums, WayBytes codes, Factors factors) {
    return _mm512_add_epi16(sums, _mm512_maddubs_epi16(Ints(codes), factors));
}

inline void widen_part(Narrow narrow, int16_t start, int16_t scale, int32_t* sums) {
    narrow = _mm512_add_epi16(narrow, _mm512_set1_epi16(start));
    const __m256i halves[2] = {_mm512_castsi512_si256(narrow),
                               _mm512_extracti64x4_epi64(narrow, 1)};
    for (int h = 0; h < 2; ++h, sums += kLanes)
        store_ints(sums,
                   add_times(load_ints(sums), _mm512_cvtepi16_epi32(halves[h]), splat_ints(scale)));
}

}  // namespace
}  // namespace hotcold
