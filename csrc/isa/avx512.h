// AVX-512 with VNNI: what quads.h needs.
#pragma once

// GCC 12 warns about the operands that its own intrinsics leave undefined.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include <cstring>

#include "kernels.h"

namespace hotcold {
namespace {

using Ints = __m512i;
using Floats = __m512;

constexpr int kLanes = 16;
constexpr int kTileTokens = 6;  // 24 sums, 4 vectors of nibbles and a broadcast: 29 registers
// Bytes that a sweep prefetches along each row. On Zen 5, both less and more are slower.
constexpr int kSweepAhead = 2048;

inline Ints splat_ints(int32_t x) { return _mm512_set1_epi32(x); }
inline Ints load_ints(const void* p) { return _mm512_loadu_si512(p); }
inline void store_ints(void* p, Ints x) { _mm512_storeu_si512(p, x); }
inline void store_floats(float* p, Ints x) { _mm512_storeu_ps(p, _mm512_cvtepi32_ps(x)); }
inline Ints low(Ints x) { return _mm512_and_si512(x, _mm512_set1_epi8(15)); }
inline Ints high(Ints x) { return low(_mm512_srli_epi16(x, 4)); }

inline __m256i load_32(const void* p) { return _mm256_loadu_si256(static_cast<const __m256i*>(p)); }
inline Ints load_pair(const void* front, const void* back) {
    return _mm512_inserti64x4(_mm512_castsi256_si512(load_32(front)), load_32(back), 1);
}

// 64 bytes, or 32 and then zeros.
template <int Bytes>
inline Ints load_row(const uint8_t* p) {
    return Bytes == 64 ? load_ints(p) : _mm512_inserti64x4(_mm512_setzero_si512(), load_32(p), 0);
}

// The thin bits for 64 bytes of nibbles, whose halves take turns in the same 32 bytes.
template <int Bits>
inline Ints load_thin(const uint8_t* p, int shift) {
    constexpr long long kNext = 2 * Bits;
    const Ints by_half = _mm512_set_epi64(kNext, kNext, kNext, kNext, 0, 0, 0, 0);
    return _mm512_srlv_epi64(_mm512_broadcast_i64x4(load_32(p)),
                             _mm512_add_epi64(by_half, _mm512_set1_epi64(shift)));
}

// The codes of each byte's two columns, from its nibbles and its thin bits.
template <int Bits>
inline void join(Ints nibbles, Ints thin, Ints out[2]) {
    const auto codes = [](Ints above, Ints below) {
        constexpr int kFirstWhereThird = 0xE4;
        const Ints both = _mm512_ternarylogic_epi32(below, above, _mm512_set1_epi8((1 << Bits) - 1),
                                                    kFirstWhereThird);
        return _mm512_and_si512(both, _mm512_set1_epi8((16 << Bits) - 1));
    };
    out[0] = codes(_mm512_slli_epi16(nibbles, Bits), thin);
    out[1] = codes(_mm512_srli_epi16(nibbles, 4 - Bits), _mm512_srli_epi16(thin, Bits));
}

// Unpacking works within 128-bit lanes, so unless Ordered, lane l of out[v] has the quads that
// belong in lane v of out[l].
template <bool Ordered>
inline void make_quads(Ints x[4], Ints out[4]) {
    const Ints across = _mm512_set_epi32(15, 11, 7, 3, 14, 10, 6, 2, 13, 9, 5, 1, 12, 8, 4, 0);
    for (int r = 0; Ordered && r < 4; ++r) x[r] = _mm512_permutexvar_epi32(across, x[r]);
    const Ints ab[2] = {_mm512_unpacklo_epi8(x[0], x[1]), _mm512_unpackhi_epi8(x[0], x[1])};
    const Ints cd[2] = {_mm512_unpacklo_epi8(x[2], x[3]), _mm512_unpackhi_epi8(x[2], x[3])};
    for (int i = 0; i < 2; ++i) {
        out[2 * i] = _mm512_unpacklo_epi16(ab[i], cd[i]);
        out[2 * i + 1] = _mm512_unpackhi_epi16(ab[i], cd[i]);
    }
}

inline void put_in_order(Ints x[4]) {
    const Ints a = _mm512_shuffle_i32x4(x[0], x[1], 0x44),
               b = _mm512_shuffle_i32x4(x[2], x[3], 0x44);
    const Ints c = _mm512_shuffle_i32x4(x[0], x[1], 0xEE),
               d = _mm512_shuffle_i32x4(x[2], x[3], 0xEE);
    x[0] = _mm512_shuffle_i32x4(a, b, 0x88), x[1] = _mm512_shuffle_i32x4(a, b, 0xDD);
    x[2] = _mm512_shuffle_i32x4(c, d, 0x88), x[3] = _mm512_shuffle_i32x4(c, d, 0xDD);
}

// Stops the compiler from loading x again for each use.
inline Ints in_register(Ints x) {
#ifdef __AVX512F__  // the tests also build this file without it
    asm("" : "+v"(x));
#endif
    return x;
}

template <int Quad>
inline Ints add_products(Ints sums, Ints nibbles, const int8_t* values) {
    int32_t quad;
    memcpy(&quad, values + 4 * Quad, sizeof quad);
    return _mm512_dpbusd_epi32(sums, nibbles, splat_ints(quad));
}

// A group's running sums over low nibbles, L, and over high ones, H. Each fits an int16, and they
// share a lane so as to take no more cache than AVX2's. It holds 4097 L + 65536 H, which is L plus
// 4096 times the sum over whole bytes: the high nibbles need no unpacking.
using Partial = Ints;
constexpr int kHighShift = 16;  // where `split` leaves H

inline Partial start_partial(int start) {
    return splat_ints(int32_t(uint32_t(start) * (4097 + 65536)));
}

inline Partial add_quads(Partial sums, Ints quads, Ints values) {
    const Ints whole = _mm512_dpbusd_epi32(_mm512_setzero_si512(), quads, values);
    return _mm512_add_epi32(_mm512_dpbusd_epi32(sums, low(quads), values),
                            _mm512_slli_epi32(whole, 12));
}

// The same for codes that are unpacked already.
inline Partial add_codes(Partial sums, const Ints codes[2], Ints values) {
    const Ints high_sums = _mm512_dpbusd_epi32(_mm512_setzero_si512(), codes[1], values);
    const Ints whole = _mm512_dpbusd_epi32(_mm512_slli_epi32(high_sums, 4), codes[0], values);
    return _mm512_add_epi32(_mm512_dpbusd_epi32(sums, codes[0], values),
                            _mm512_slli_epi32(whole, 12));
}

inline Partial shifted(Partial sums, Ints bits) { return _mm512_sllv_epi32(sums, bits); }

inline void split(Partial sums, Ints out[2]) {
    out[0] = _mm512_mullo_epi16(sums, splat_ints(61441));  // the inverse of 4097, modulo 65536
    out[1] = _mm512_dpwssd_epi32(sums, out[0], splat_ints(uint16_t(-4097)));
}

// In these two, the scale is in one half of each lane, and only that half of `narrow` counts.
inline Ints add_times(Ints sums, Ints narrow, Ints scale) {
    return _mm512_dpwssd_epi32(sums, narrow, scale);
}

inline Ints add_rounded(Ints sums, Ints narrow, Ints scale, Floats factors) {
    const Floats product = _mm512_cvtepi32_ps(_mm512_madd_epi16(narrow, scale));
    return _mm512_add_epi32(sums, _mm512_cvtps_epi32(_mm512_mul_ps(product, factors)));
}

inline Floats load_factors(const uint8_t* scales, float inverse_top) {
    return _mm512_mul_ps(_mm512_cvtph_ps(load_32(scales)), _mm512_set1_ps(inverse_top));
}

// Adds Bytes of four rows times their groups, of which there are four, or two, to the rows' sums.
template <int Bytes>
inline void add_groups(const uint8_t* const* rows, ptrdiff_t at, const Group* front, Ints wide[4]) {
    const Group* back = Bytes == 64 ? front + 2 : front;  // if the same, they meet zeros
    const Ints values[2] = {load_pair(front[0].values, back[0].values),
                            load_pair(front[1].values, back[1].values)};
    // The last 64 bytes of two groups have their scales in words 12 and 30.
    static_assert(sizeof(Group) == 36 && offsetof(Group, scale) == 32);
    constexpr long long kFour = 0x0001000100010001;
    const Ints words = _mm512_set_epi64(62 * kFour, 44 * kFour, 62 * kFour, 44 * kFour, 30 * kFour,
                                        12 * kFour, 30 * kFour, 12 * kFour);
    const Ints scales =
        _mm512_permutex2var_epi16(load_ints(reinterpret_cast<const char*>(front) + 8), words,
                                  load_ints(reinterpret_cast<const char*>(back) + 8));
    for (int r = 0; r < 4; ++r) {
        const Ints both = load_row<Bytes>(rows[r] + at), zero = _mm512_setzero_si512();
        const Ints narrow = _mm512_packs_epi32(_mm512_dpbusd_epi32(zero, low(both), values[0]),
                                               _mm512_dpbusd_epi32(zero, high(both), values[1]));
        wide[r] = _mm512_dpwssd_epi32(wide[r], narrow, scales);
    }
}

inline void sum_each(const Ints x[4], uint32_t out[4]) {
    const auto merge = [](Ints a, Ints b) {
        return _mm512_add_epi32(_mm512_unpacklo_epi32(a, b), _mm512_unpackhi_epi32(a, b));
    };
    Ints sums = merge(merge(x[0], x[2]), merge(x[1], x[3]));
    sums = _mm512_add_epi32(sums, _mm512_shuffle_i32x4(sums, sums, 0x4E));
    sums = _mm512_add_epi32(sums, _mm512_shuffle_i32x4(sums, sums, 0xB1));
    memcpy(out, &sums, 4 * sizeof *out);
}

}  // namespace
}  // namespace hotcold
