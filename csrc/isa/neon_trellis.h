// 64-bit Arm: what the loops over trellis rows need. A way is one row, since the widening
// multiplications cost no more than interleaving rows for dot products would.
#pragma once

#include <arm_neon.h>

#include <cstddef>

namespace hotcold {
namespace {

constexpr int kWays = 4, kParts = 2;
constexpr int kBlocksAhead = 4;

typedef uint8_t RowBytes __attribute__((vector_size(16)));
using WayBytes = RowBytes;
using Factors = int8x16_t;
using Wide = uint32x4_t;

struct Narrow {
    int16x8_t front, back;
};

inline RowBytes look_up(const uint8_t* table, RowBytes indices) {
    return RowBytes(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(indices)));
}

inline WayBytes load_way(const uint8_t* const* rows, int way, size_t at, int part) {
    return WayBytes(vld1q_u8(rows[way] + at + 16 * part));
}

inline Factors factors_of(const int8_t* values, int way) { return vdupq_n_s8(values[way]); }

// Codes are below 128, so they are the same when signed.
inline Narrow add_way(Narrow sums, WayBytes codes, Factors factors) {
    const int8x16_t bytes = int8x16_t(codes);
    return {vmlal_s8(sums.front, vget_low_s8(bytes), vget_low_s8(factors)),
            vmlal_high_s8(sums.back, bytes, factors)};
}

inline void widen_part(Narrow narrow, int16_t start, int16_t scale, int32_t* sums) {
    const int16x8_t halves[2] = {narrow.front, narrow.back};
    for (int h = 0; h < 2; ++h, sums += 8) {
        const int16x8_t half = int16x8_t(uint16x8_t(halves[h]) + uint16_t(start));
        vst1q_s32(sums, vmlal_n_s16(vld1q_s32(sums), vget_low_s16(half), scale));
        vst1q_s32(sums + 4, vmlal_high_n_s16(vld1q_s32(sums + 4), half, scale));
    }
}

inline Wide add_dots(Wide sums, RowBytes codes, RowBytes values, int16_t scale) {
    const int32x4_t dots = vdotq_s32(vdupq_n_s32(0), int8x16_t(codes), int8x16_t(values));
    return vmlaq_n_u32(sums, Wide(dots), uint32_t(scale));
}

}  // namespace
}  // namespace hotcold
