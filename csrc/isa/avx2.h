// AVX2, FMA and F16C: the vector type, and the sweeps over nibbles.
#pragma once

#include <immintrin.h>

#include <cstring>

#include "isa/prefetch.h"
#include "isa/thin.h"
#include "isa/unroll.h"
#include "isa/x86_bytes.h"
#include "kernels.h"
// This builds on x86_bytes.h.
#include "isa/trellis_decode.h"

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

inline Ints masked(Ints x, int mask) { return _mm256_and_si256(x, _mm256_set1_epi8(char(mask))); }

// Moves each byte's bits up, or down. Those that enter from a neighbour must be masked away.
template <int Up>
inline Ints moved(Ints x) {
    if (Up == 0) return x;
    return Up > 0 ? _mm256_slli_epi16(x, Up) : _mm256_srli_epi16(x, -Up);
}

// The codes of two columns, from their byte of nibbles and their thin bits, which are Shift up.
template <int Bits, int Shift>
inline void join(Ints nibbles, Ints thin, Ints& first, Ints& second) {
    constexpr int kMask = (1 << Bits) - 1;
    thin = moved<-Shift>(thin);
    first = masked(moved<Bits>(nibbles), 15 << Bits) | masked(thin, kMask);
    const Ints below_high = masked(moved<4 - 2 * Bits>(thin), kMask << (4 - Bits));
    second = moved<Bits - 4>(masked(nibbles, 0xF0) | below_high);
}

// 64 columns of two rows as byte pairs, which one vpmaddubsw multiplies and adds.
inline void interleave(const uint8_t* first, const uint8_t* second, Ints out[4]) {
    const Ints a = load_ints(first), b = load_ints(second);
    const Ints front = _mm256_unpacklo_epi8(a, b), back = _mm256_unpackhi_epi8(a, b);
    out[0] = low(front), out[1] = low(back), out[2] = high(front), out[3] = high(back);
}

// The same for step `Step` of a block's four, with thin bits. The pointers are to the block.
template <int Bits, int Step, bool Nibbles = true>
inline void interleave(const uint8_t* first, const uint8_t* second, const uint8_t* first_thin,
                       const uint8_t* second_thin, Ints out[4]) {
    constexpr int kAt = 32 * Step, kShift = thin_shift(kAt, Bits);
    if constexpr (Bits == 0) return interleave(first + kAt, second + kAt, out);
    const Ints a = Nibbles ? load_ints(first + kAt) : Ints{};
    const Ints b = Nibbles ? load_ints(second + kAt) : Ints{};
    const Ints c = load_ints(first_thin + thin_byte(kAt, Bits));
    const Ints d = load_ints(second_thin + thin_byte(kAt, Bits));
    join<Bits, kShift>(_mm256_unpacklo_epi8(a, b), _mm256_unpacklo_epi8(c, d), out[0], out[2]);
    join<Bits, kShift>(_mm256_unpackhi_epi8(a, b), _mm256_unpackhi_epi8(c, d), out[1], out[3]);
}

// Calls step(Size<0>) to step(Size<3>), for each 32 of a block's bytes that are `left`.
template <class Step>
__attribute__((always_inline)) inline void each_step(ptrdiff_t left, const Step& step) {
    step(Size<0>{});
    if (left > 32) step(Size<1>{});
    if (left > 64) step(Size<2>{});
    if (left > 96) step(Size<3>{});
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

// A group's scale, in the low half of a lane and in the high one.
struct Scale {
    int32_t even, odd;
};

inline Scale both_halves(int scale) { return {scale, scale << 16}; }

// Adds 16 int16 sums, times the scale, to int32 sums: the even lanes, then the odd ones.
template <bool Scaled>
inline void widen(Ints narrow, const Scale& scale, const F32* factors, int32_t* sums) {
    Ints even = _mm256_madd_epi16(narrow, _mm256_set1_epi32(scale.even));
    Ints odd = _mm256_madd_epi16(narrow, _mm256_set1_epi32(scale.odd));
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

template <bool First, bool Last, int Bits, bool Scaled = false>
void sweep(const Pass& pass, const Pass& next, size_t offset, int bytes, float inverse_top,
           Ints* narrow, int32_t* sums) {
    int16_t pairs[2];
    memcpy(pairs, pass.values, sizeof pairs);
    const Ints ab = _mm256_set1_epi16(pairs[0]), cd = _mm256_set1_epi16(pairs[1]);
    const Ints start = _mm256_set1_epi16(int16_t(pass.start * (1 << Bits)));
    const Ints carry = _mm256_set1_epi16(int16_t(1 << pass.shift));
    const Scale scale = both_halves(pass.scale);
    const Pass at = pass;  // a copy, which no store can change
    // Sums `left` bytes from j on, up to a block, and prefetches a block of `wanted`.
    const auto block = [&](ptrdiff_t j, ptrdiff_t left, const Pass& wanted,
                           ptrdiff_t fetched) __attribute__((always_inline)) {
        const ptrdiff_t thin = size_t(j) * Bits / 4;
        each_step(left, [&](auto step) __attribute__((always_inline)) {
            for (int r = 0; r < 2; ++r)
                __builtin_prefetch(wanted.rows[step % 2 * 2 + r] + fetched + step / 2 * 64);
            const uint8_t* scales = Scaled ? at.scales + 4 * (j + 32 * step) : nullptr;
            if (Scaled)
                __builtin_prefetch(scales + 2 * kAhead),
                    __builtin_prefetch(scales + 2 * kAhead + 64);
            Ints front[4], back[4];
            interleave<Bits, step>(at.rows[0] + j, at.rows[1] + j, at.thin[0] + thin,
                                   at.thin[1] + thin, front);
            for (int v = 0; v < 4; ++v) {
                const Ints before = First  ? start
                                    : Bits ? _mm256_mullo_epi16(narrow[v], carry)
                                           : narrow[v];
                front[v] = add_products(before, front[v], ab);
            }
            keep(front[0], front[1]), keep(front[2], front[3]);
            interleave<Bits, step>(at.rows[2] + j, at.rows[3] + j, at.thin[2] + thin,
                                   at.thin[3] + thin, back);
            for (int v = 0; v < 4; ++v) {
                const Ints sum = add_products(front[v], back[v], cd);
                F32 factors[2];
                if (Scaled) load_factors(scales, v, inverse_top, factors);
                if (Last)
                    widen<Scaled>(sum, scale, factors, sums + 16 * v);
                else
                    narrow[v] = sum;
            }
            narrow += 4, sums += 64;
        });
    };
    const ptrdiff_t end = offset + bytes;
    ptrdiff_t j = offset;
    for (; j + kAhead < end; j += kBlock / 2) {
        for (int r = 0; Bits && r < 4; ++r)
            __builtin_prefetch(at.thin[r] + size_t(j + kAhead) * Bits / 4);
        block(j, kBlock / 2, at, j + kAhead);
    }
    for (ptrdiff_t fetched = offset; j < end; j += kBlock / 2, fetched += kBlock / 2) {
        fetch_thin(next, fetched);
        block(j, end - j, next, fetched);
    }
}

void nibble_axpy(const Pass* passes, int count, size_t offset, int columns, float inverse_top,
                 int32_t* sums) {
    Ints narrow[kTile / 16];
    for (int p = 0; p < count; ++p) {
        const bool first = p == 0 || passes[p - 1].scale, last = passes[p].scale;
        auto variant = first ? sweep<true, true, 0, true> : sweep<false, true, 0, true>;
        if (!last || !passes[p].scales)
            with_bits(passes[p].thin_bits, [&](auto bits) {
                variant = first ? (last ? sweep<true, true, bits> : sweep<true, false, bits>)
                                : (last ? sweep<false, true, bits> : sweep<false, false, bits>);
            });
        variant(passes[p], passes[p + 1], offset, columns / 2, inverse_top, narrow, sums);
    }
}

}  // namespace
}  // namespace hotcold
