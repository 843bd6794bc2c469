// AVX2: what the loops over trellis rows need. A way is two rows as byte pairs.
#pragma once

#include "isa/avx2.h"

namespace hotcold {
namespace {

constexpr int kWays = 2, kParts = 2;
constexpr int kBlocksAhead = 4;

using WayBytes = RowBytes;
using Factors = Ints;
using Narrow = Ints;
typedef uint32_t Wide __attribute__((vector_size(32)));

inline WayBytes load_way(const uint8_t* const* rows, int way, size_t at, int part) {
    const Ints a = load_ints(rows[2 * way] + at), b = load_ints(rows[2 * way + 1] + at);
    return WayBytes(part ? _mm256_unpackhi_epi8(a, b) : _mm256_unpacklo_epi8(a, b));
}

inline Factors factors_of(const int8_t* values, int way) {
    int16_t pair;
    memcpy(&pair, values + 2 * way, sizeof pair);
    return _mm256_set1_epi16(pair);
}

inline Narrow add_way(Narrow sums, WayBytes codes, Factors factors) {
    return add_products(sums, Ints(codes), factors);
}

inline void widen_part(Narrow narrow, int16_t start, int16_t scale, int32_t* sums) {
    widen<false>(_mm256_add_epi16(narrow, _mm256_set1_epi16(start)), both_halves(scale), nullptr,
                 sums);
}

inline Wide add_dots(Wide sums, RowBytes codes, RowBytes values, int16_t scale) {
    const Ints pairs = _mm256_maddubs_epi16(Ints(codes), Ints(values));
    sums += Wide(_mm256_madd_epi16(pairs, _mm256_set1_epi16(scale)));
    asm("" : "+x"(sums));  // stops the compiler from regrouping sums, which spills them
    return sums;
}

}  // namespace
}  // namespace hotcold
