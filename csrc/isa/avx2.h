// AVX2, FMA and F16C: the vector type, and the loops over nibbles.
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

constexpr int kPairs = kGroup / 2;
constexpr int kPlanes = 4;  // unpacked at a time

// A token's group, ready to broadcast: only 32-bit broadcasts from memory are free.
struct Spread {
    alignas(32) int32_t pairs[kPairs];
    int32_t start;
    Scale scale;

    void set(const Group& group, int centre, int weight) {
        const Ints halves = _mm256_permute4x64_epi64(load_ints(group.values), 0xD8);
        store_ints(pairs, _mm256_unpacklo_epi16(halves, halves));
        store_ints(pairs + 8, _mm256_unpackhi_epi16(halves, halves));
        start = int32_t(uint16_t(group.start * (centre / 8)) * 0x10001u);
        scale = both_halves(group.scale * weight);
    }
};

// 32 columns of one plane for up to six tokens: twelve sums stay in registers. Inlined, they
// may not.
template <int Tokens, bool Scaled>
__attribute__((noinline)) void multiply(const Ints (*nibbles)[2], const F32 (*factors)[2],
                                        const Spread* __restrict spread, int32_t* sums,
                                        int stride) {
    Ints narrow[Tokens][2];
#pragma GCC unroll 6
    for (int t = 0; t < Tokens; ++t)
        narrow[t][0] = narrow[t][1] = _mm256_set1_epi32(spread[t].start);
#pragma GCC unroll 4
    for (int p = 0; p < kPairs; ++p) {
        const Ints left = nibbles[p][0], right = nibbles[p][1];
#pragma GCC unroll 6
        for (int t = 0; t < Tokens; ++t) {
            const Ints values = _mm256_set1_epi32(spread[t].pairs[p]);
            narrow[t][0] = add_products(narrow[t][0], left, values);
            narrow[t][1] = add_products(narrow[t][1], right, values);
            keep(narrow[t][0], narrow[t][1]);
        }
    }
#pragma GCC unroll 6
    for (int t = 0; t < Tokens; ++t)
#pragma GCC unroll 2
        for (int v = 0; v < 2; ++v)
            widen<Scaled>(narrow[t][v], spread[t].scale, factors[v], sums + t * stride + 16 * v);
}

using Unpacked = Ints[kPlanes][kPairs][2];  // 32 columns of a few planes

// Fills in out[s][g] for each 32 columns s, from byte `offset` of the nibbles on.
template <int Bits, bool Nibbles>
void unpack(const Plane& plane, size_t row_bytes, size_t offset, int columns, int g,
            Unpacked* out) {
    // The last blocks of a row are smaller, and so may start inside a thin run.
    const int skipped = int(offset % 128 / 32), steps = columns / 64;
    offset -= 32 * skipped;
    for (int p = 0; p < kPairs; ++p) {
        const uint8_t *rows[2] = {}, *thin[2] = {};
        for (int i = 0; i < 2; ++i) {
            const int r = 2 * p + i < plane.count ? 2 * p + i : 0;  // spare rows meet zeros
            if (Nibbles) rows[i] = plane.rows + r * row_bytes + offset;
            if (Bits) thin[i] = plane.thin + r * plane.thin_bytes + thin_byte(offset, Bits);
        }
        each_step(32 * (skipped + steps), [&](auto step) __attribute__((always_inline)) {
            if (step < skipped) return;
            Ints four[4];
            interleave<Bits, step, Nibbles>(rows[0], rows[1], thin[0], thin[1], four);
            for (int v = 0; v < 4; ++v) out[2 * (step - skipped) + v / 2][g][p][v % 2] = four[v];
        });
    }
}

// The same for a plane of whole codes.
void unpack_codes(const Plane& plane, size_t offset, int columns, int g, Unpacked* out) {
    for (int p = 0; p < kPairs; ++p) {
        alignas(32) uint8_t room[2][kBlock];
        const uint8_t* first = codes_of(plane, 2 * p, int(2 * offset), columns, room[0]);
        const uint8_t* second = codes_of(plane, 2 * p + 1, int(2 * offset), columns, room[1]);
        for (int s = 0; s < columns / 32; ++s) {
            const Ints a = load_ints(first + 32 * s), b = load_ints(second + 32 * s);
            out[s][g][p][0] = _mm256_unpacklo_epi8(a, b);
            out[s][g][p][1] = _mm256_unpackhi_epi8(a, b);
        }
    }
}

template <bool Scaled>
void multiply_planes(const Plane* planes, int count, size_t row_bytes, size_t offset, int columns,
                     const Group* groups, size_t group_stride, int tokens, float inverse_top,
                     int32_t* sums) {
    Unpacked nibbles[kBlock / 32];
    F32 factors[kBlock / 32][kPlanes][2][2];
    for (int first = 0; first < count; first += kPlanes) {
        const int chunk = count - first < kPlanes ? count - first : kPlanes;
        for (int g = 0; g < chunk; ++g)
            with_bits(planes[first + g].thin_bits, [&](auto bits) {
                if (planes[first + g].codes)
                    return unpack_codes(planes[first + g], offset, columns, g, nibbles);
                const auto variant =
                    planes[first + g].rows ? unpack<bits, true> : unpack<bits, false>;
                variant(planes[first + g], row_bytes, offset, columns, g, nibbles);
            });
        for (int g = 0; Scaled && g < chunk; ++g)
            for (int v = 0; v < columns / 16; ++v)
                load_factors(planes[first + g].scales + 4 * offset + 128 * (v / 4), v % 4,
                             inverse_top, factors[v / 2][g][v % 2]);
        const int last = first + 2 * kPlanes < count ? first + 2 * kPlanes : count;
        PlaneFetcher fetcher = {planes + first + chunk, planes + last, row_bytes, offset,
                                columns / 2};
        in_tiles<6>(tokens, [&](int token, auto size) {
            Spread spread[kPlanes][size];
            for (int g = 0; g < chunk; ++g) {
                const Plane plane = planes[first + g];
                const Group* group = groups + token * group_stride + plane.group;
                for (int t = 0; t < size; ++t, group += group_stride)
                    spread[g][t].set(*group, plane.centre, plane.weight);
            }
            for (int s = 0; s < columns / 32; ++s)
                for (int g = 0; g < chunk; ++g) {
                    fetcher.fetch(2);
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
