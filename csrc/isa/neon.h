// 64-bit Arm: the vector type.
#pragma once

#include <arm_neon.h>

#include <cstring>

namespace hotcold {
namespace {

struct F32 {
    float32x4_t front, back;
};

inline F32 operator+(F32 a, F32 b) { return {a.front + b.front, a.back + b.back}; }
inline F32 operator-(F32 a, F32 b) { return {a.front - b.front, a.back - b.back}; }
inline F32 operator*(F32 a, F32 b) { return {a.front * b.front, a.back * b.back}; }
inline F32 splat(float x) { return {vdupq_n_f32(x), vdupq_n_f32(x)}; }
inline F32 load(const float* p) { return {vld1q_f32(p), vld1q_f32(p + 4)}; }
inline void store(float* p, F32 x) { vst1q_f32(p, x.front), vst1q_f32(p + 4, x.back); }
inline F32 mul_add(F32 a, F32 b, F32 c) {
    return {vfmaq_f32(c.front, a.front, b.front), vfmaq_f32(c.back, a.back, b.back)};
}

inline F32 load_halves(const void* p) {
    const float16x8_t halves = vreinterpretq_f16_u8(vld1q_u8(static_cast<const uint8_t*>(p)));
    return {vcvt_f32_f16(vget_low_f16(halves)), vcvt_high_f32_f16(halves)};
}

inline float from_half(uint16_t x) {
    __fp16 half;
    memcpy(&half, &x, sizeof x);
    return half;
}

inline uint16_t to_half(float x) {
    return vget_lane_u16(vreinterpret_u16_f16(vcvt_f16_f32(vdupq_n_f32(x))), 0);
}

inline F32 to_floats(int16x8_t x) {
    return {vcvtq_f32_s32(vmovl_s16(vget_low_s16(x))), vcvtq_f32_s32(vmovl_high_s16(x))};
}

inline F32 load_bytes(const int8_t* p) { return to_floats(vmovl_s8(vld1_s8(p))); }

// The 32 nibbles of 16 bytes as floats: the low ones, then the high ones.
inline void load_nibbles(const uint8_t* p, F32 out[4]) {
    const uint8x16_t both = vld1q_u8(p);
    for (int h = 0; h < 2; ++h) {
        const int8x16_t nibbles = vreinterpretq_s8_u8(h ? both >> 4 : both & 15);
        out[2 * h] = to_floats(vmovl_s8(vget_low_s8(nibbles)));
        out[2 * h + 1] = to_floats(vmovl_high_s8(nibbles));
    }
}

inline F32 hadamard8(F32 x) {
    const auto four = [](float32x4_t y) {
        y = vfmaq_f32(vrev64q_f32(y), y, float32x4_t{1, -1, 1, -1});
        return vfmaq_f32(vextq_f32(y, y, 2), y, float32x4_t{1, 1, -1, -1});
    };
    const float32x4_t a = four(x.front), b = four(x.back);
    return {a + b, a - b};
}

}  // namespace
}  // namespace hotcold
