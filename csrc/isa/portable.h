// Any processor: plain loops, which the compiler vectorizes for the baseline instruction set.
#pragma once

#include <cstring>

#include "isa/portable_bytes.h"
#include "isa/thin.h"
#include "kernels.h"
// This builds on portable_bytes.h.
#include "isa/trellis_decode.h"

namespace hotcold {
namespace {

struct F32 {
    float lanes[8];
};

template <class Lane>
inline F32 each(const Lane& lane) {
    F32 out;
    for (int i = 0; i < 8; ++i) out.lanes[i] = lane(i);
    return out;
}

inline F32 operator+(F32 a, F32 b) {
    return each([&](int i) { return a.lanes[i] + b.lanes[i]; });
}
inline F32 operator-(F32 a, F32 b) {
    return each([&](int i) { return a.lanes[i] - b.lanes[i]; });
}
inline F32 operator*(F32 a, F32 b) {
    return each([&](int i) { return a.lanes[i] * b.lanes[i]; });
}
inline F32 splat(float x) {
    return each([&](int) { return x; });
}
inline F32 load(const float* p) {
    return each([&](int i) { return p[i]; });
}
inline void store(float* p, F32 x) { memcpy(p, x.lanes, sizeof x); }
inline F32 mul_add(F32 a, F32 b, F32 c) { return a * b + c; }

// Moved into a float's fields, a half is too small by 2^112, subnormals included.
inline float from_half(uint16_t x) {
    const uint32_t special = (x & 0x7C00) == 0x7C00 ? 0x7F800000u : 0;
    const uint32_t bits = uint32_t(x & 0x8000) << 16 | uint32_t(x & 0x7FFF) << 13 | special;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value * 0x1p112f;
}

// Rounds to nearest even. |x| is at most the largest half, or NaN.
inline uint16_t to_half(float x) {
    if (x != x) return 0x7E00;
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    const uint32_t sign = bits >> 16 & 0x8000, size = bits & 0x7FFFFFFF;
    if (size < 0x38800000) return uint16_t(sign | __builtin_lrintf(__builtin_fabsf(x) * 0x1p24f));
    return uint16_t(sign | (size - 0x38000000 + 0xFFF + (size >> 13 & 1)) >> 13);
}

inline F32 load_halves(const void* p) {
    uint16_t halves[8];
    memcpy(halves, p, sizeof halves);
    return each([&](int i) { return from_half(halves[i]); });
}

inline F32 load_bytes(const int8_t* p) {
    return each([&](int i) { return float(p[i]); });
}

inline F32 hadamard8(F32 x) {
    for (int step = 1; step < 8; step *= 2)
        x = each([&](int i) { return x.lanes[i ^ step] + (i & step ? -x.lanes[i] : x.lanes[i]); });
    return x;
}

inline void load_nibbles(const uint8_t* p, F32 out[4]) {
    for (int v = 0; v < 4; ++v)
        out[v] = each([&](int i) { return float(p[v % 2 * 8 + i] >> (v / 2 * 4) & 15); });
}

// The codes of 64 columns, from the nibbles' byte `at` on. Either plane may be null.
inline void load_codes(const uint8_t* __restrict row, const uint8_t* __restrict thin, int bits,
                       size_t at, uint8_t* __restrict codes) {
    if (!row) memset(codes, 0, 64);
    for (int j = 0; row && j < 32; ++j)
        codes[j] = row[at + j] & 15, codes[j + 32] = row[at + j] >> 4;
    if (!bits) return;
    thin += thin_byte(at, bits);
    for (int half = 0; half < 2; ++half, codes += 32) {
        const int shift = thin_shift(at, bits) + half * bits, mask = (1 << bits) - 1;
        for (int j = 0; j < 32; ++j)
            codes[j] = uint8_t(codes[j] << bits | (thin[j] >> shift & mask));
    }
}

// Unsigned sums wrap on the way to a result that fits an int16.
inline void add_codes(const uint8_t* __restrict codes, int8_t value, uint16_t* __restrict narrow) {
    for (int j = 0; j < 64; ++j) narrow[j] += uint16_t(value * codes[j]);
}

// `scales` is a plane's, if it has any, and `first` the column at which `narrow` starts.
inline void widen(uint16_t* narrow, int start, int16_t scale, const uint8_t* scales, size_t first,
                  float inverse_top, int columns, int32_t* sums) {
    if (scales) {
        for (int c = 0; c < columns; ++c) {
            const uint8_t* half = scales + 2 * (first + c);
            const float factor = from_half(uint16_t(half[0] | half[1] << 8)) * inverse_top;
            const float sum = float(int16_t(narrow[c] + start) * scale);
            sums[c] = int32_t(uint32_t(sums[c]) + uint32_t(__builtin_lrintf(sum * factor)));
        }
    } else {
        for (int c = 0; c < columns; ++c) sums[c] += int16_t(narrow[c] + start) * scale;
    }
    memset(narrow, 0, columns * sizeof *narrow);
}

void nibble_axpy(const Pass* passes, int count, size_t offset, int columns, float inverse_top,
                 int32_t* sums) {
    uint16_t narrow[kTile] = {};
    for (const Pass* pass = passes; pass < passes + count; ++pass) {
        for (int c = 0; pass->shift && c < columns; ++c)
            narrow[c] = uint16_t(narrow[c] << pass->shift);
        with_bits(pass->thin_bits, [&](auto bits) {
            for (int r = 0; r < 4; ++r)
                for (int c = 0; c < columns; c += 64) {
                    uint8_t codes[64];
                    load_codes(pass->rows[r], pass->thin[r], bits, offset + c / 2, codes);
                    add_codes(codes, pass->values[r], narrow + c);
                }
        });
        if (pass->scale)
            widen(narrow, pass->start * (1 << pass->thin_bits), pass->scale, pass->scales,
                  2 * offset, inverse_top, columns, sums);
    }
}

void nibble_matmul(const Patch& patch) {
    uint8_t codes[kBlock / 64][kGroup][64];
    const int strips = patch.columns / 64;
    for (const Plane* plane = patch.planes; plane < patch.planes + patch.count; ++plane) {
        for (int r = 0; r < plane->count; ++r) {
            uint8_t room[kBlock];
            const uint8_t* whole = plane->codes ? codes_of(*plane, r, patch, room) : nullptr;
            for (int s = 0; s < strips; ++s)
                if (whole)
                    memcpy(codes[s][r], whole + 64 * s, 64);
                else
                    load_codes(plane->rows ? plane->rows + r * patch.row_bytes : nullptr,
                               plane->thin + r * plane->thin_bytes, plane->thin_bits,
                               patch.first / 2 + 32 * s, codes[s][r]);
        }
        for (int t = 0; t < patch.tokens; ++t) {
            const Group& group = patch.groups[t * patch.group_stride + plane->group];
            const auto scale = int16_t(group.scale * plane->weight);
            for (int s = 0; s < strips; ++s) {
                uint16_t narrow[64] = {};
                for (int r = 0; r < plane->count; ++r)
                    add_codes(codes[s][r], group.values[r], narrow);
                widen(narrow, group.start * (plane->centre / 8), scale, plane->scales,
                      patch.first + 64 * s, patch.inverse_top, 64,
                      patch.sums + t * patch.sums_stride + 64 * s);
            }
        }
    }
}

void nibble_to_floats(const int32_t* sums, int columns, float* out) {
    for (int c = 0; c < columns; ++c) out[c] = float(sums[c]);
}

void nibble_dot(const uint8_t* const* rows, int columns, const Operand& x, float* out) {
    for (int r = 0; r < 4; ++r) {
        int32_t total = 0;
        for (int g = 0; g < columns / kGroup; ++g) {
            const Group& group = x.groups[g];
            const uint8_t* bytes = rows[r] + g / 2 * 32;
            int sum = group.start;
            for (int j = 0; j < kGroup; ++j)
                sum += int16_t(group.values[j]) * int16_t(bytes[j] >> (g % 2 * 4) & 15);
            total += sum * group.scale;
        }
        out[r] = float(total);
    }
}

// Leaves every Q4_0 block to q4_0_dot's plain loop.
inline int add_blocks(const uint8_t* const*, int, const Operand&, uint32_t*) { return 0; }

}  // namespace
}  // namespace hotcold
