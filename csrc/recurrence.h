// What the recurrent mixers share: a short causal convolution, and the decay of their state.
#pragma once

#include <algorithm>
#include <cmath>

#include "operators.h"
#include "rounded.h"

namespace hotcold {

constexpr int kMostTaps = 16;
constexpr int kRunTokens = 16;  // that meet a head's matrix while it is in the first cache

inline float softplus(float x) { return x > 20 ? x : rounded::log1p(rounded::exp(x)); }

// A tiny decay counts as none left: its products would be subnormal, which is slow on Intel.
inline float decay_of(float logarithm) { return logarithm < -40 ? 0 : rounded::exp(logarithm); }

// Of each channel by itself, followed by SiLU.
struct Convolution {
    const float* weights;  // (taps, channels), the oldest token's first
    const float* bias;     // (channels); may be null
    int taps, channels;

    // Of its last inputs, (taps - 1, channels), which a snapshot keeps.
    size_t history_floats() const { return size_t(taps - 1) * channels; }
};

// One call's tokens, and before them those of the convolution's history.
class ConvolutionInputs {
public:
    // x is (tokens, width), and starts with the channels. A null history stands for zeros.
    ConvolutionInputs(const Kernels& kernels, const Convolution& convolution, const float* history,
                      const float* x, int width)
        : kernels_(kernels),
          convolution_(convolution),
          zeros_(history ? 0 : convolution.history_floats()),
          history_(history ? history : zeros_.data()),
          x_(x),
          width_(width) {}
    ConvolutionInputs(const ConvolutionInputs&) = delete;

    // The history's tokens have negative numbers.
    const float* row(int token) const {
        if (token >= 0) return x_ + size_t(token) * width_;
        return history_ + size_t(convolution_.taps - 1 + token) * convolution_.channels;
    }

    void convolve(int token, Range channels, float* out) const {
        const auto& [weights, bias, taps, stride] = convolution_;
        // Rows of x lie too far apart for the processor to see the next one coming.
        fetch(row(token + 1) + channels.first, channels.size);
        const float* inputs[kMostTaps];
        for (int tap = 0; tap < taps; ++tap)
            inputs[tap] = row(token - (taps - 1) + tap) + channels.first;
        kernels_.convolve(inputs, weights + channels.first, stride,
                          bias ? bias + channels.first : nullptr, taps, channels.size, out);
    }

    // Writes these channels of the history that token `end` starts from.
    void save_history(int end, Range channels, float* history) const {
        const int kept = convolution_.taps - 1;
        for (int i = 0; i < kept; ++i)
            std::copy_n(row(end - kept + i) + channels.first, channels.size,
                        history + size_t(i) * convolution_.channels + channels.first);
    }

private:
    const Kernels& kernels_;
    const Convolution convolution_;
    const std::vector<float> zeros_;
    const float *const history_, *const x_;
    const int width_;
};

}  // namespace hotcold
