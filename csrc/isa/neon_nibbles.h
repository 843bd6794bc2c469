// 64-bit Arm with dot products: what quads.h needs, and Q4_0's blocks.
#pragma once

#include <arm_neon.h>

#include <cstring>

#include "isa/prefetch.h"
#include "kernels.h"

namespace hotcold {
namespace {

using Ints = int32x4_t;
using Floats = float32x4_t;

constexpr int kLanes = 4;
constexpr int kTileTokens = 4;  // 16 sums, 4 vectors of nibbles and 4 of values: 24 registers
constexpr int kSweepAhead = kAhead;

inline Ints splat_ints(int32_t x) { return vdupq_n_s32(x); }
inline Ints load_ints(const int32_t* p) { return vld1q_s32(p); }
// A vector is never longer than what is left of a row.
template <int Bytes = 16>
inline Ints load_row(const uint8_t* p) {
    return vreinterpretq_s32_u8(vld1q_u8(p));
}
inline void store_ints(int32_t* p, Ints x) { vst1q_s32(p, x); }
inline void store_floats(float* p, Ints x) { vst1q_f32(p, vcvtq_f32_s32(x)); }
inline Ints low(Ints x) { return vreinterpretq_s32_u8(vreinterpretq_u8_s32(x) & 15); }
inline Ints high(Ints x) { return vreinterpretq_s32_u8(vreinterpretq_u8_s32(x) >> 4); }

inline Ints add_dots(Ints sums, Ints nibbles, int8x16_t values) {
    return vdotq_s32(sums, vreinterpretq_s8_s32(nibbles), values);
}

template <int Bits>
inline Ints load_thin(const uint8_t* p, int shift) {
    return vreinterpretq_s32_u8(vshlq_u8(vld1q_u8(p), vdupq_n_s8(int8_t(-shift))));
}

// The codes of each byte's two columns, from its nibbles and its thin bits.
template <int Bits>
inline void join(Ints nibbles, Ints thin, Ints out[2]) {
    const uint8x16_t below = uint8x16_t(thin);
    out[0] = Ints(vsliq_n_u8(below, uint8x16_t(low(nibbles)), Bits));
    out[1] = Ints(vsliq_n_u8(below >> Bits, uint8x16_t(high(nibbles)), Bits));
}

// They are always in order.
template <bool Ordered>
inline void make_quads(const Ints rows[4], Ints out[4]) {
    const uint8x16x2_t ab = vzipq_u8(uint8x16_t(rows[0]), uint8x16_t(rows[1]));
    const uint8x16x2_t cd = vzipq_u8(uint8x16_t(rows[2]), uint8x16_t(rows[3]));
    for (int i = 0; i < 2; ++i) {
        const uint16x8_t x = vreinterpretq_u16_u8(ab.val[i]), y = vreinterpretq_u16_u8(cd.val[i]);
        out[2 * i] = vreinterpretq_s32_u16(vzip1q_u16(x, y));
        out[2 * i + 1] = vreinterpretq_s32_u16(vzip2q_u16(x, y));
    }
}

inline Ints in_register(Ints x) { return x; }

template <int Quad>
inline Ints add_products(Ints sums, Ints nibbles, const int8_t* values) {
    return vdotq_laneq_s32(sums, vreinterpretq_s8_s32(nibbles), vld1q_s8(values + Quad / 4 * 16),
                           Quad % 4);
}

// A group's running sums over low nibbles and over high ones.
struct Partial {
    Ints low, high;
};
constexpr int kHighShift = 0;

inline Partial start_partial(int start) { return {splat_ints(start), splat_ints(start)}; }
inline void put_in_order(Partial*) {}
inline void split(Partial sums, Ints out[2]) { out[0] = sums.low, out[1] = sums.high; }

inline Partial shifted(Partial sums, Ints bits) {
    return {vshlq_s32(sums.low, bits), vshlq_s32(sums.high, bits)};
}

inline Partial add_codes(Partial sums, const Ints codes[2], Ints values) {
    const int8x16_t bytes = vreinterpretq_s8_s32(values);
    return {add_dots(sums.low, codes[0], bytes), add_dots(sums.high, codes[1], bytes)};
}

inline Partial add_quads(Partial sums, Ints quads, Ints values) {
    const Ints codes[2] = {low(quads), high(quads)};
    return add_codes(sums, codes, values);
}

// Unsigned, because these sums may wrap.
inline Ints add_times(Ints sums, Ints narrow, Ints scale) {
    return Ints(vmlaq_u32(uint32x4_t(sums), uint32x4_t(narrow), uint32x4_t(scale)));
}

inline Ints add_rounded(Ints sums, Ints narrow, Ints scale, Floats factors) {
    const Ints rounded = vcvtnq_s32_f32(vcvtq_f32_s32(narrow * scale) * factors);
    return Ints(uint32x4_t(sums) + uint32x4_t(rounded));
}

inline Floats load_factors(const uint8_t* scales, float inverse_top) {
    return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(scales))) * inverse_top;
}

// Adds Bytes of four rows times their groups to the rows' sums.
template <int Bytes>
inline void add_groups(const uint8_t* const* rows, ptrdiff_t at, const Group* groups,
                       Ints wide[4]) {
    for (int part = 0; part < Bytes; part += 32, groups += 2)
#pragma GCC unroll 4
        for (int r = 0; r < 4; ++r) {
            const uint8_t* row = rows[r] + at + part;
            for (int h = 0; h < 2; ++h) {
                Ints narrow = {};
                for (int i = 0; i < 32; i += 16)
                    narrow = add_dots(narrow, h ? high(load_row(row + i)) : low(load_row(row + i)),
                                      vld1q_s8(groups[h].values + i));
                wide[r] = add_times(wide[r], narrow, splat_ints(groups[h].scale));
            }
        }
}

inline Ints sum_each(const Ints x[4]) {
    return vpaddq_s32(vpaddq_s32(x[0], x[1]), vpaddq_s32(x[2], x[3]));
}

inline void sum_each(const Ints x[4], uint32_t out[4]) { vst1q_u32(out, uint32x4_t(sum_each(x))); }

// Adds Q4_0 blocks to the sums, one of each row at a time. Returns how many.
inline int add_blocks(const uint8_t* const* rows, int blocks, const Operand& x, uint32_t* sums) {
    Ints total = Ints(vld1q_u32(sums));
    for (int b = 0; b < blocks; ++b) {
        const int at = 18 * b;
        if (b % 3 == 0) fetch_ahead(rows, at, 18 * blocks);
        const Group& group = x.groups[b];
        const int8x16_t front = vld1q_s8(group.values), back = vld1q_s8(group.values + 16);
        const Ints start = splat_ints(group.start / 4);  // a multiple of 8, shared among the lanes
        Ints narrow[4];
        uint16x4_t halves = {};
        for (int r = 0; r < 4; ++r) {
            const Ints both = load_row(rows[r] + at + 2);
            narrow[r] = add_dots(add_dots(start, low(both), front), high(both), back);
            uint16_t half;
            memcpy(&half, rows[r] + at, sizeof half);
            halves[r] = half;
        }
        total = add_rounded(total, sum_each(narrow), splat_ints(group.scale),
                            vcvt_f32_f16(vreinterpret_f16_u16(halves)) * x.inverse_top);
    }
    vst1q_u32(sums, uint32x4_t(total));
    return blocks;
}

}  // namespace
}  // namespace hotcold
