// Kernels over rows that decode to floats. Each column is summed in the order of the rows, and a
// zero multiplier changes no sum, so `axpy` and `matmul` give the same bits.
#pragma once

#include "isa/prefetch.h"
#include "isa/unroll.h"
#include "isa/vectors.h"

namespace hotcold {
namespace {

struct F16 {
    static constexpr int kBytes = 64;  // for 32 columns
    static void decode(const uint8_t* p, F32 out[4]) {
        for (int v = 0; v < 4; ++v) out[v] = load_halves(p + 16 * v);
    }
};

struct Q4_0 {
    static constexpr int kBytes = 18;  // a float16 scale, then 32 nibbles
    static void decode(const uint8_t* p, F32 out[4]) {
        const float scale = from_half(uint16_t(p[0] | p[1] << 8));
        load_nibbles(p + 2, out);
        for (int v = 0; v < 4; ++v) out[v] = mul_add(out[v], splat(scale), splat(-8 * scale));
    }
};

template <class Format>
void float_axpy(const uint8_t* rows, size_t row_bytes, int count, int columns, const float* x,
                float* out) {
    int scanned = 0;
    const auto next_four = [&](int* chosen) {
        int found = 0;
        for (; scanned < count && found < 4; ++scanned)
            if (x[scanned] != 0) chosen[found++] = scanned;
        return found;
    };
    int now[4], next[4] = {};
    for (int found = next_four(next); found;) {
        const int taken = found;
        memcpy(now, next, sizeof now);
        found = next_four(next);
        for (int b = 0; b < columns / 32; ++b) {
            F32 sums[4], weights[4];
            for (int v = 0; v < 4; ++v) sums[v] = load(out + 32 * b + 8 * v);
            for (int r = 0; r < taken; ++r) {
                __builtin_prefetch(rows + next[r] * row_bytes + b * Format::kBytes);
                Format::decode(rows + now[r] * row_bytes + b * Format::kBytes, weights);
                for (int v = 0; v < 4; ++v)
                    sums[v] = mul_add(splat(x[now[r]]), weights[v], sums[v]);
            }
            for (int v = 0; v < 4; ++v) store(out + 32 * b + 8 * v, sums[v]);
        }
    }
}

template <class Format>
void float_matmul(const uint8_t* rows, size_t row_bytes, int count, int columns, const float* x,
                  size_t x_stride, int tokens, float* out) {
    constexpr int kChunk = 64;  // rows decoded at a time
    F32 weights[kBlock / 16][kChunk][2];
    memset(out, 0, size_t(tokens) * columns * sizeof *out);
    for (int first = 0; first < count; first += kChunk) {
        const int chunk = count - first < kChunk ? count - first : kChunk;
        for (int r = 0; r < chunk; ++r)
            for (int b = 0; b < columns / 32; ++b) {
                F32 four[4];
                Format::decode(rows + (first + r) * row_bytes + b * Format::kBytes, four);
                for (int v = 0; v < 4; ++v) weights[2 * b + v / 2][r][v % 2] = four[v];
            }
        in_tiles<6>(tokens, [&](int token, auto size) {
            const float* values = x + token * x_stride + first;
            for (int s = 0; s < columns / 16; ++s) {
                float* corner = out + token * columns + 16 * s;
                F32 left[size], right[size];
                for (int t = 0; t < size; ++t)
                    left[t] = load(corner + t * columns), right[t] = load(corner + t * columns + 8);
                for (int r = 0; r < chunk; ++r)
                    for (int t = 0; t < size; ++t) {
                        const F32 value = splat(values[t * x_stride + r]);
                        left[t] = mul_add(value, weights[s][r][0], left[t]);
                        right[t] = mul_add(value, weights[s][r][1], right[t]);
                    }
                for (int t = 0; t < size; ++t)
                    store(corner + t * columns, left[t]), store(corner + t * columns + 8, right[t]);
            }
        });
    }
}

void f16_dot(const uint8_t* const* rows, int columns, const Operand& x, float* out) {
    F32 sums[4][2] = {};
    for (int c = 0; c < columns; c += 32) {
        fetch_ahead(rows, 2 * c, 2 * columns);
#ifdef __clang__  // which would spill the sums if it unrolled all four
#pragma unroll 2
#endif
        for (int v = 0; v < 4; ++v)
            for (int r = 0; r < 4; ++r)
                sums[r][v % 2] = mul_add(load(x.values + c + 8 * v),
                                         load_halves(rows[r] + 2 * c + 16 * v), sums[r][v % 2]);
    }
    for (int r = 0; r < 4; ++r) out[r] = sum_lanes(sums[r][0] + sums[r][1]);
}

// In integers, each block rounded as a Plane's sum is.
void q4_0_dot(const uint8_t* const* rows, int columns, const Operand& x, float* out) {
    uint32_t sums[4] = {};
    for (int b = add_blocks(rows, columns / kGroup, x, sums); b < columns / kGroup; ++b)
        for (int r = 0; r < 4; ++r) {
            const Group& group = x.groups[b];
            const uint8_t* block = rows[r] + b * Q4_0::kBytes;
            int sum = group.start;
            for (int j = 0; j < 16; ++j)
                sum += group.values[j] * (block[2 + j] & 15) +
                       group.values[j + 16] * (block[2 + j] >> 4);
            const float factor = from_half(uint16_t(block[0] | block[1] << 8)) * x.inverse_top;
            sums[r] += uint32_t(__builtin_lrintf(float(sum * group.scale) * factor));
        }
    for (int r = 0; r < 4; ++r) out[r] = float(int32_t(sums[r]));
}

}  // namespace
}  // namespace hotcold
