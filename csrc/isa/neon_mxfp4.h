// 64-bit Arm: what mxfp4.h needs.
#pragma once

#include <arm_neon.h>

#include "kernels.h"

namespace hotcold {
namespace {

struct Codes {
    int8x16_t first, second;
};

struct Shorts {
    int16x8_t front, back;
};

inline void decode_pairs(const uint8_t* first, const uint8_t* second, Codes out[4]) {
    const int8x16_t table = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    for (int i = 0; i < 2; ++i) {
        const uint8x16_t a = vld1q_u8(first + 16 * i), b = vld1q_u8(second + 16 * i);
        out[i] = {vqtbl1q_s8(table, a & 15), vqtbl1q_s8(table, b & 15)};
        out[i + 2] = {vqtbl1q_s8(table, a >> 4), vqtbl1q_s8(table, b >> 4)};
    }
}

inline Shorts start_shorts(int) { return {vdupq_n_s16(0), vdupq_n_s16(0)}; }

inline Shorts add_pairs(Shorts sums, Codes codes, int32_t twin) {
    const int8x16_t a = vdupq_n_s8(int8_t(twin)), b = vdupq_n_s8(int8_t(twin >> 8));
    sums.front = vmlal_s8(sums.front, vget_low_s8(codes.first), vget_low_s8(a));
    sums.front = vmlal_s8(sums.front, vget_low_s8(codes.second), vget_low_s8(b));
    sums.back = vmlal_high_s8(vmlal_high_s8(sums.back, codes.first, a), codes.second, b);
    return sums;
}

inline void add_shifted(Shorts narrow, int v, int scale, const uint8_t* shifts, int32_t* sums) {
    // A negative count shifts down. Only a lane's lowest byte counts, so large ones are capped.
    const int8x16_t by = -vreinterpretq_s8_u8(vminq_u8(vld1q_u8(shifts + 16 * v), vdupq_n_u8(31)));
    const auto add = [&](int16x8_t values, int16x8_t counts, int32_t* to) {
        const int32x4_t front = vmull_n_s16(vget_low_s16(values), int16_t(scale));
        const int32x4_t back = vmull_high_n_s16(values, int16_t(scale));
        vst1q_s32(to, vld1q_s32(to) + vshlq_s32(front, vmovl_s16(vget_low_s16(counts))));
        vst1q_s32(to + 4, vld1q_s32(to + 4) + vshlq_s32(back, vmovl_high_s16(counts)));
    };
    add(narrow.front, vmovl_s8(vget_low_s8(by)), sums + 16 * v);
    add(narrow.back, vmovl_high_s8(by), sums + 16 * v + 8);
}

}  // namespace
}  // namespace hotcold
