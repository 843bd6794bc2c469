// Kernels over one token's vector. The plain loops have no branches, so they vectorize.
#pragma once

#include <cstring>

#include "kernels.h"

namespace hotcold {
namespace {

template <class To, class From>
inline To same_bits(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

inline float sum_lanes(F32 x) {
    float v[8];
    store(v, x);
    return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7]));
}

// Adding this rounds a small float to a whole number, which lands in the sum's low bits.
constexpr float kRounder = 0x1.8p23f;

// 2^n times a Taylor polynomial of the remainder; relative error under 3e-7.
inline float exponential(float x) {
    // With a constant on each side, GCC would work out the caller's result for e^87 in every lane.
    // SiLU's is mostly subnormal, which is slow.
    x = __builtin_fabsf(x) > 87.0f ? __builtin_copysignf(87.0f, x) : x;
    const float shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
    const float r = (x - n * 0.693359375f) + n * 2.12194440e-4f;  // ln 2, in two parts
    const float tail = 1.0f / 6 + r * (1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720)));
    const float power = same_bits<float>((same_bits<uint32_t>(shifted) + 127) << 23);
    return (1.0f + r * (1.0f + r * (0.5f + r * tail))) * power;
}

int select_rows(const float* __restrict x, const int32_t* order, const float* centre,
                const float* norms, int count, float threshold, float* __restrict out) {
    for (int r = 0; r < count; ++r) out[r] = x[order[r]];
    int skipped = 0;
    for (int r = 0; r < count; ++r) {
        const float value = out[r] - centre[r];
        const bool skip = __builtin_fabsf(value) * norms[r] < threshold;
        out[r] = skip ? 0.0f : value;
        skipped += skip;
    }
    return skipped;
}

void group_peaks(float* __restrict x, const float* scales, int count, float* __restrict peaks) {
    if (scales)
        for (int r = 0; r < count; ++r) x[r] *= scales[r];
    for (int g = 0; g * kGroup < count; ++g, x += kGroup) {
        int32_t peak = 0;  // compared as integers, NaN is the largest
#pragma GCC unroll 1
        for (int r = 0; r < kGroup; ++r) {
            const int32_t size = same_bits<int32_t>(x[r]) & 0x7FFFFFFF;
            peak = size > peak ? size : peak;
        }
        peaks[g] = same_bits<float>(peak);
    }
}

void round_groups(const float* __restrict x, float unit, int count, Group* __restrict groups) {
    for (int g = 0; g < count; ++g, x += kGroup) {
        const float inverse = groups[g].scale ? 1.0f / (unit * groups[g].scale) : 0.0f;
        int sum = 0;
#pragma GCC unroll 1
        for (int r = 0; r < kGroup; ++r) {
            const int value =
                same_bits<int32_t>(x[r] * inverse + kRounder) - same_bits<int32_t>(kRounder);
            groups[g].values[r] = int8_t(value);
            sum += value;
        }
        groups[g].start = int16_t(-8 * sum);
    }
}

// The butterflies among `Count` vectors, held in registers.
template <int Count>
inline void butterflies(F32 (&x)[Count]) {
#pragma GCC unroll 3
    for (int step = 1; step < Count; step *= 2)
#pragma GCC unroll 8
        for (int i = 0; i < Count; ++i)
            if (!(i & step)) {
                const F32 a = x[i], b = x[i + step];
                x[i] = a + b, x[i + step] = a - b;
            }
}

template <int Count>
inline void join_blocks_of_64(float* x) {
    for (int i = 0; i < 64; i += 8) {
        F32 held[Count];
        for (int v = 0; v < Count; ++v) held[v] = load(x + i + 64 * v);
        butterflies(held);
        for (int v = 0; v < Count; ++v) store(x + i + 64 * v, held[v]);
    }
}

void hadamard(float* x, int size, float added) {
    const F32 scale = splat(1.0f / __builtin_sqrtf(float(size)));
    for (int i = 0; i < size; i += 64) {
        F32 held[8];
        for (int v = 0; v < 8; ++v)
            held[v] = hadamard8((load(x + i + 8 * v) + splat(added)) * scale);
        butterflies(held);
        for (int v = 0; v < 8; ++v) store(x + i + 8 * v, held[v]);
    }
    if (size == 128) join_blocks_of_64<2>(x);
    if (size == 256) join_blocks_of_64<4>(x);
}

void rescale(const float* __restrict x, int size, float unit, const float* columns, float top,
             const float* bias, bool add, float* __restrict out) {
    const auto write = [&](const auto& value) {
        if (add)
            for (int c = 0; c < size; ++c) out[c] += value(c);
        else
            for (int c = 0; c < size; ++c) out[c] = value(c);
    };
    const auto with_bias = [&](const auto& value) {
        if (!bias) return write(value);
        write([&](int c) { return value(c) + bias[c]; });
    };
    if (!columns) return with_bias([&](int c) { return x[c] * unit * top; });
    with_bias([&](int c) { return x[c] * unit * columns[c]; });
}

void normalize(const float* x, const float* weight, const float* bias, int size, float eps,
               float* out) {
    const int whole = size / 8 * 8;
    float mean = 0;
    if (bias) {
        F32 sums = splat(0);
        for (int i = 0; i < whole; i += 8) sums = sums + load(x + i);
        mean = sum_lanes(sums);
        for (int i = whole; i < size; ++i) mean += x[i];
        mean /= float(size);
    }
    F32 squares = splat(0);
    for (int i = 0; i < whole; i += 8) {
        const F32 centred = load(x + i) - splat(mean);
        squares = mul_add(centred, centred, squares);
    }
    float sum = sum_lanes(squares);
    for (int i = whole; i < size; ++i) sum += (x[i] - mean) * (x[i] - mean);
    // An overflow must not pass for a vector of zeros.
    const float scale = sum - sum + 1.0f / __builtin_sqrtf(sum / float(size) + eps);
    for (int i = 0; i < size; ++i) out[i] = (x[i] - mean) * scale * weight[i];
    if (bias)
        for (int i = 0; i < size; ++i) out[i] += bias[i];
}

// The normal distribution's, by formula 26.2.17 of Abramowitz and Stegun: within 1e-7.
inline float cumulative(float x) {
    const float t = 1.0f / (1.0f + 0.2316419f * __builtin_fabsf(x));
    const float series =
        t * (0.319381530f +
             t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
    const float tail = 0.39894228f * exponential(-0.5f * x * x) * series;
    return x < 0 ? tail : 1.0f - tail;
}

constexpr float kGluLimit = 7;  // GLU_LIMIT in parts/common/specs.py

// Every comparison lets NaN through.
void activate(const float* gate, const float* up, int size, Activation activation, float threshold,
              float* out) {
    const auto apply = [&](auto function) {
        for (int i = 0; i < size; ++i) out[i] = function(gate[i]);
    };
    if (activation == Activation::clamped_glu) {
        // Two loops, for the reason given in `exponential`.
        apply([](float x) { return x > kGluLimit ? kGluLimit : x; });
        for (int i = 0; i < size; ++i) out[i] /= 1.0f + exponential(-1.702f * out[i]);
        for (int i = 0; up && i < size; ++i)
            out[i] *= (up[i] > kGluLimit ? kGluLimit : up[i] < -kGluLimit ? -kGluLimit : up[i]) + 1;
        return;
    }
    if (activation == Activation::silu)
        apply([](float x) { return x / (1.0f + exponential(-x)); });
    else if (activation == Activation::sigmoid)
        apply([](float x) { return 1.0f / (1.0f + exponential(-x)); });
    else if (activation == Activation::gelu)
        apply([](float x) { return x * cumulative(x); });
    else if (activation == Activation::gelu_tanh)
        apply([](float x) {
            return x / (1.0f + exponential(-1.59576912f * (1.0f + 0.044715f * x * x) * x));
        });
    else if (activation == Activation::relu2)
        apply([=](float x) { return x <= threshold ? 0.0f : x * x; });
    else
        apply([=](float x) { return x <= threshold ? 0.0f : x; });
    if (up && activation == Activation::drelu)
        for (int i = 0; i < size; ++i) out[i] *= up[i] < 0 ? 0.0f : up[i];
    else if (up)
        for (int i = 0; i < size; ++i) out[i] *= up[i];
}

void convolve(const float* const* inputs, const float* weights, size_t weight_stride,
              const float* bias, int taps, int size, float* out) {
    for (int i = 0; i < size; i += 8) {
        F32 sum = load(inputs[0] + i) * load(weights + i);
        for (int tap = 1; tap < taps; ++tap)
            sum = mul_add(load(inputs[tap] + i), load(weights + tap * weight_stride + i), sum);
        store(out + i, bias ? sum + load(bias + i) : sum);
    }
    activate(out, nullptr, size, Activation::silu, 0, out);
}

void store_halves(const float* x, int size, uint16_t* out, size_t out_stride) {
    for (int i = 0; i < size; ++i)
        out[i * out_stride] = to_half(x[i] > 65504.0f    ? 65504.0f
                                      : x[i] < -65504.0f ? -65504.0f
                                                         : x[i]);
}

// Four streams keep more reads in flight than one.
float read_floats(const float* x, size_t size) {
    F32 sums[4] = {};
    const size_t part = size / 4;
    for (size_t i = 0; i < part; i += 16)
        for (int s = 0; s < 4; ++s) {
            __builtin_prefetch(x + s * part + i + 128);
            sums[s] = sums[s] + (load(x + s * part + i) + load(x + s * part + i + 8));
        }
    return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

}  // namespace
}  // namespace hotcold
