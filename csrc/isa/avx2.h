// AVX2, FMA and F16C: the vector type, and the loops over nibbles.
#pragma once

#include <immintrin.h>

#include <cstring>

#include "isa/prefetch.h"
#include "isa/unroll.h"
#include "kernels.h"

namespace hotcold {
namespace {

using F32 = __m256;  // eight floats, with + - * /

inline F32 splat(float x) { return _mm256_set1_ps(x); }
inline F32 load(const float* p) { return _mm256_loadu_ps(p); }
inline void store(float* p, F32 x) { _mm256_storeu_ps(p, x); }
inline F32 mul_add(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
inline F32 load_halves(const void* p) {
    return _mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i*>(p)));
}
inline F32 load_bytes(const int8_t* p) {
    const __m128i bytes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(p));
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(bytes));
}
inline float from_half(uint16_t x) { return _cvtsh_ss(x); }
inline uint16_t to_half(float x) { return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT); }

inline F32 hadamard8(F32 x) {
    x = mul_add(x, F32{1, -1, 1, -1, 1, -1, 1, -1}, _mm256_permute_ps(x, 0xB1));
    x = mul_add(x, F32{1, 1, -1, -1, 1, 1, -1, -1}, _mm256_permute_ps(x, 0x4E));
    return mul_add(x, F32{1, 1, 1, 1, -1, -1, -1, -1}, _mm256_permute2f128_ps(x, x, 1));
}

using Ints = __m256i;

inline Ints load_ints(const void* p) { return _mm256_loadu_si256(static_cast<const Ints*>(p)); }
inline void store_ints(void* p, Ints x) { _mm256_storeu_si256(static_cast<Ints*>(p), x); }
inline Ints load_pair(const void* front, const void* back) {
    return _mm256_loadu2_m128i(static_cast<const __m128i*>(back),
                               static_cast<const __m128i*>(front));
}
inline Ints low(Ints x) { return _mm256_and_si256(x, _mm256_set1_epi8(15)); }
inline Ints high(Ints x) { return low(_mm256_srli_epi16(x, 4)); }

// The 32 nibbles of 16 bytes as floats: the low ones, then the high ones.
inline void load_nibbles(const uint8_t* p, F32 out[4]) {
    for (int i = 0; i < 2; ++i) {
        const Ints bytes =
            _mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(p + 8 * i)));
        out[i] = _mm256_cvtepi32_ps(low(bytes));
        out[i + 2] = _mm256_cvtepi32_ps(_mm256_srli_epi32(bytes, 4));
    }
}

// 64 columns of two rows as byte pairs, which one vpmaddubsw multiplies and adds.
inline void interleave(const uint8_t* first, const uint8_t* second, Ints out[4]) {
    const Ints a = load_ints(first), b = load_ints(second);
    const Ints front = _mm256_unpacklo_epi8(a, b), back = _mm256_unpackhi_epi8(a, b);
    out[0] = low(front), out[1] = low(back), out[2] = high(front), out[3] = high(back);
}

// Stops the compiler from regrouping sums, which spills them.
inline void keep(Ints& a, Ints& b) { asm("" : "+x"(a), "+x"(b)); }

inline Ints add_products(Ints sums, Ints nibbles, Ints values) {
    return _mm256_add_epi16(sums, _mm256_maddubs_epi16(nibbles, values));
}

inline Ints scaled(Ints sums, F32 factors) {
    return _mm256_cvtps_epi32(_mm256_cvtepi32_ps(sums) * factors);
}

// From the Q4_0 scales of 64 columns, the factors for their vector `v` of sums, in widen's order.
inline void load_factors(const uint8_t* scales, int v, float inverse_top, F32 out[2]) {
    const Ints even_first = _mm256_setr_epi64x(0x0D0C090805040100, 0x0F0E0B0A07060302,
                                               0x0D0C090805040100, 0x0F0E0B0A07060302);
    const uint8_t* first = scales + 64 * (v / 2) + 16 * (v % 2);
    const Ints halves = _mm256_permute4x64_epi64(
        _mm256_shuffle_epi8(load_pair(first, first + 32), even_first), 0xD8);
    out[0] = _mm256_cvtph_ps(_mm256_castsi256_si128(halves)) * inverse_top;
    out[1] = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1)) * inverse_top;
}

// Adds 16 int16 sums, times the scale, to int32 sums: the even lanes, then the odd ones.
template <bool Scaled>
inline void widen(Ints narrow, int scale, const F32* factors, int32_t* sums) {
    Ints even = _mm256_madd_epi16(narrow, _mm256_set1_epi32(scale));
    Ints odd = _mm256_madd_epi16(narrow, _mm256_set1_epi32(scale << 16));
    if (Scaled) even = scaled(even, factors[0]), odd = scaled(odd, factors[1]);
    store_ints(sums, _mm256_add_epi32(load_ints(sums), even));
    store_ints(sums + 8, _mm256_add_epi32(load_ints(sums + 8), odd));
}

void nibble_to_floats(const int32_t* sums, int columns, float* out) {
    for (int i = 0; i < columns / 16; ++i) {
        const F32 even = _mm256_cvtepi32_ps(load_ints(sums + 16 * i));
        const F32 odd = _mm256_cvtepi32_ps(load_ints(sums + 16 * i + 8));
        const F32 a = _mm256_unpacklo_ps(even, odd), b = _mm256_unpackhi_ps(even, odd);
        float* first = out + 32 * (i / 2) + 8 * (i % 2);
        store(first, _mm256_permute2f128_ps(a, b, 0x20));
        store(first + 16, _mm256_permute2f128_ps(a, b, 0x31));
    }
}

template <bool First, bool Last, bool Scaled = false>
void sweep(const Pass& pass, const Pass& next, size_t offset, int bytes, float inverse_top,
           Ints* narrow, int32_t* sums) {
    int16_t pairs[2];
    memcpy(pairs, pass.values, sizeof pairs);
    const Ints ab = _mm256_set1_epi16(pairs[0]), cd = _mm256_set1_epi16(pairs[1]);
    const Ints start = _mm256_set1_epi16(pass.start);
    const int scale = pass.scale;
    const uint8_t *a = pass.rows[0] + offset, *b = pass.rows[1] + offset;
    const uint8_t *c = pass.rows[2] + offset, *d = pass.rows[3] + offset;
    const uint8_t* scales = Scaled ? pass.scales + 4 * offset : nullptr;
    const auto step = [&](ptrdiff_t j) __attribute__((always_inline)) {
        if (Scaled)
            __builtin_prefetch(scales + 4 * j + 2 * kAhead),
                __builtin_prefetch(scales + 4 * j + 2 * kAhead + 64);
        Ints front[4], back[4];
        interleave(a + j, b + j, front);
        for (int v = 0; v < 4; ++v)
            front[v] = add_products(First ? start : narrow[v], front[v], ab);
        keep(front[0], front[1]), keep(front[2], front[3]);
        interleave(c + j, d + j, back);
        for (int v = 0; v < 4; ++v) {
            const Ints sum = add_products(front[v], back[v], cd);
            F32 factors[2];
            if (Scaled) load_factors(scales + 4 * j, v, inverse_top, factors);
            if (Last)
                widen<Scaled>(sum, scale, factors, sums + 16 * v);
            else
                narrow[v] = sum;
        }
        narrow += 4, sums += 64;
    };
    ptrdiff_t j = 0;
    for (; j + 64 <= bytes - kAhead; j += 64) {
        __builtin_prefetch(a + j + kAhead), __builtin_prefetch(b + j + kAhead);
        __builtin_prefetch(c + j + kAhead), __builtin_prefetch(d + j + kAhead);
        step(j), step(j + 32);
    }
    for (ptrdiff_t fetch = offset; j < bytes; j += 64, fetch += 64) {
        for (const uint8_t* row : next.rows) __builtin_prefetch(row + fetch);
        step(j);
        if (j + 32 < bytes) step(j + 32);
    }
}

void nibble_axpy(const Pass* passes, int count, size_t offset, int columns, float inverse_top,
                 int32_t* sums) {
    Ints narrow[kTile / 16];
    for (int p = 0; p < count; ++p) {
        const bool first = p == 0 || passes[p - 1].scale, last = passes[p].scale;
        auto variant = first ? (last ? sweep<true, true> : sweep<true, false>)
                             : (last ? sweep<false, true> : sweep<false, false>);
        if (last && passes[p].scales)
            variant = first ? sweep<true, true, true> : sweep<false, true, true>;
        variant(passes[p], passes[p + 1], offset, columns / 2, inverse_top, narrow, sums);
    }
}

constexpr int kPairs = kGroup / 2;
constexpr int kPlanes = 4;  // unpacked at a time

// A token's group, ready to broadcast: only 32-bit broadcasts from memory are free.
struct Spread {
    alignas(32) int32_t pairs[kPairs];
    int32_t start, scale;
};

// 32 columns of one plane for up to six tokens: twelve sums stay in registers.
template <int Tokens, bool Scaled>
inline void multiply(const Ints (*nibbles)[2], const F32 (*factors)[2], const Spread* spread,
                     int32_t* sums, int stride) {
    Ints narrow[Tokens][2];
    for (int t = 0; t < Tokens; ++t)
        narrow[t][0] = narrow[t][1] = _mm256_set1_epi32(spread[t].start);
#pragma GCC unroll 2
    for (int p = 0; p < kPairs; ++p) {
        const Ints left = nibbles[p][0], right = nibbles[p][1];
        for (int t = 0; t < Tokens; ++t) {
            const Ints values = _mm256_set1_epi32(spread[t].pairs[p]);
            narrow[t][0] = add_products(narrow[t][0], left, values);
            narrow[t][1] = add_products(narrow[t][1], right, values);
            keep(narrow[t][0], narrow[t][1]);
        }
    }
    for (int t = 0; t < Tokens; ++t)
        for (int v = 0; v < 2; ++v)
            widen<Scaled>(narrow[t][v], spread[t].scale, factors[v], sums + t * stride + 16 * v);
}

template <bool Scaled>
void multiply_planes(const Plane* planes, int count, size_t row_bytes, size_t offset, int columns,
                     const Group* groups, size_t group_stride, int tokens, float inverse_top,
                     int32_t* sums) {
    Ints nibbles[kBlock / 32][kPlanes][kPairs][2];
    F32 factors[kBlock / 32][kPlanes][2][2];
    const auto row_of = [&](const Plane& plane, int r) {
        return plane.rows + (r < plane.count ? r : 0) * row_bytes +
               offset;  // spare rows meet zeros
    };
    for (int first = 0; first < count; first += kPlanes) {
        const int chunk = count - first < kPlanes ? count - first : kPlanes;
        for (int g = 0; g < chunk; ++g)
            for (int p = 0; p < kPairs; ++p) {
                const uint8_t* a = row_of(planes[first + g], 2 * p);
                const uint8_t* b = row_of(planes[first + g], 2 * p + 1);
                for (int s = 0; s < columns / 32; s += 2) {
                    Ints four[4];
                    interleave(a + 16 * s, b + 16 * s, four);
                    for (int v = 0; v < 4; ++v) nibbles[s + v / 2][g][p][v % 2] = four[v];
                }
            }
        for (int g = 0; Scaled && g < chunk; ++g)
            for (int v = 0; v < columns / 16; ++v)
                load_factors(planes[first + g].scales + 4 * offset + 128 * (v / 4), v % 4,
                             inverse_top, factors[v / 2][g][v % 2]);
        // The next chunk's rows are fetched a few at a time, behind the arithmetic.
        int fetched = (first + chunk) * kGroup;
        const int last = (first + 2 * kPlanes < count ? first + 2 * kPlanes : count) * kGroup;
        in_tiles<6>(tokens, [&](int token, auto size) {
            Spread spread[kPlanes][size];
            for (int g = 0; g < chunk; ++g)
                for (int t = 0; t < size; ++t) {
                    const Plane& plane = planes[first + g];
                    const Group& group = groups[(token + t) * group_stride + plane.group];
                    const Ints pairs = _mm256_permute4x64_epi64(load_ints(group.values), 0xD8);
                    store_ints(spread[g][t].pairs, _mm256_unpacklo_epi16(pairs, pairs));
                    store_ints(spread[g][t].pairs + 8, _mm256_unpackhi_epi16(pairs, pairs));
                    spread[g][t].start = int32_t(uint16_t(group.start) * 0x10001u);
                    spread[g][t].scale = group.scale * plane.weight;
                }
            for (int s = 0; s < columns / 32; ++s)
                for (int g = 0; g < chunk; ++g) {
                    for (int i = 0; i < 2 && fetched < last; ++i, ++fetched) {
                        const uint8_t* row = row_of(planes[fetched / kGroup], fetched % kGroup);
                        __builtin_prefetch(row), __builtin_prefetch(row + columns / 2 - 1);
                    }
                    multiply<size, Scaled>(nibbles[s][g], factors[s][g], spread[g],
                                           sums + token * columns + 32 * s, columns);
                }
        });
    }
}

void nibble_matmul(const Plane* planes, int count, size_t row_bytes, size_t offset, int columns,
                   const Group* groups, size_t group_stride, int tokens, float inverse_top,
                   int32_t* sums) {
    const auto variant = planes->scales ? multiply_planes<true> : multiply_planes<false>;
    variant(planes, count, row_bytes, offset, columns, groups, group_stride, tokens, inverse_top,
            sums);
}

}  // namespace
}  // namespace hotcold
