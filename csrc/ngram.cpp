#include "ngram.h"

namespace hotcold {
namespace {

constexpr float kLeastAgreement = 1e-6f;  // under the root, unless it is 0

float gate_of(float agreement) {
    if (agreement == 0) return 0.5f;
    const float root = std::sqrt(std::max(std::abs(agreement), kLeastAgreement));
    return 1 / (1 + rounded::exp(-std::copysign(root, agreement)));
}

}  // namespace

void recur(Cpu& cpu, const NGram& ngram, const float* x, const float* residual, int tokens,
           const float* before, float* after, float* out) {
    const Kernels& kernels = cpu.kernels;
    const int width = ngram.width, streams = ngram.streams, taps = ngram.convolution.taps;
    const size_t row = ngram.values(), kept = ngram.snapshot_floats();
    // The convolution's inputs, of the snapshot's tokens and then of these, and a row a thread.
    const size_t all = kept + tokens * row;
    float* inputs = cpu.inputs.get(all + size_t(cpu.pool.threads()) * width);
    if (before)
        std::copy_n(before, kept, inputs);
    else
        std::fill_n(inputs, kept, 0.0f);

    cpu.pool.run(tokens * streams, [&](int task, int thread) {
        const size_t token = task / streams, stream = size_t(task % streams) * width;
        const size_t at = token * row + stream;
        const float *keys = x + token * ngram.inputs(), *value = keys + row;
        float *key = inputs + all + size_t(thread) * width, *query = out + at;
        kernels.norm(keys + stream, ngram.key_norm + stream, nullptr, width, ngram.eps, key);
        kernels.norm(residual + at, ngram.query_norm + stream, nullptr, width, ngram.eps, query);
        const float gate =
            gate_of(kernels.delta.inner_product(key, query, width) / std::sqrt(float(width)));
        for (int c = 0; c < width; ++c) out[at + c] = gate * value[c];
        kernels.norm(out + at, ngram.convolution_norm + stream, nullptr, width, ngram.eps,
                     inputs + kept + at);
    });
    cpu.pool.run(tokens * streams, [&](int task, int thread) {
        const size_t stream = size_t(task % streams) * width, at = task / streams * row + stream;
        const float* tapped[kMostTaps];
        for (int tap = 0; tap < taps; ++tap) tapped[tap] = inputs + at + tap * row * ngram.dilation;
        float* mixed = inputs + all + size_t(thread) * width;
        kernels.convolve(tapped, ngram.convolution.weights + stream, row, nullptr, taps, width,
                         mixed);
        for (int c = 0; c < width; ++c) out[at + c] += mixed[c];
    });
    std::copy_n(inputs + tokens * row, kept, after);
    cpu.bytes_read += int64_t(tokens) * (taps - 1) * row * sizeof(float);
}

}  // namespace hotcold
