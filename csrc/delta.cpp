#include "delta.h"

#include <algorithm>
#include <cmath>

namespace hotcold {
namespace {

constexpr int kRun = 16;  // tokens that meet a matrix while it is in the first cache
constexpr float kUnitEps = 1e-6f;
// A smaller decay counts as none left: its products would be subnormal, which is slow on Intel.
constexpr float kLeastLogDecay = -40;

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

// One task: a key head, and the value heads that share it.
class KeyHead {
public:
    KeyHead(const Kernels& kernels, const Delta& delta, int head, const float* x,
            const float* history, float* scratch)
        : kernels_(kernels),
          delta_(delta),
          sharing_(delta.value_heads / delta.key_heads),
          first_head_(head * sharing_),
          x_(x),
          history_(history),
          scratch_(scratch),
          parts_{{head * delta.key_dim, delta.key_dim},
                 {delta.keys() + head * delta.key_dim, delta.key_dim},
                 {2 * delta.keys() + first_head_ * delta.value_dim, sharing_ * delta.value_dim}} {}

    // For each token of a run: its query, its key, its values, and one head's output.
    static int token_floats(const Delta& delta) {
        return 2 * delta.key_dim + (delta.value_heads / delta.key_heads + 1) * delta.value_dim;
    }

    // `source` and `target` are all heads' matrices. A null source stands for zeros.
    void run(int first, int count, const float* rates, const float* source, float* target,
             float* out) const {
        const int rows = delta_.key_dim, columns = delta_.value_dim;
        DeltaToken tokens[kRun];
        for (int t = 0; t < count; ++t) tokens[t] = prepare(first + t, t);
        for (int head = first_head_; head < first_head_ + sharing_; ++head) {
            for (int t = 0; t < count; ++t)
                set_rates(rates + size_t(first + t) * 2 * delta_.value_heads, head, tokens[t]);
            const size_t at = size_t(head) * rows * columns;
            if (!source) std::fill_n(target + at, size_t(rows) * columns, 0.0f);
            kernels_.delta.rule(tokens, count, rows, columns, (source ? source : target) + at,
                                target + at);
            for (int t = 0; t < count; ++t) {
                const float* gates = input(first + t) + delta_.channels() + head * columns;
                float* read = tokens[t].out;
                kernels_.norm(read, delta_.norm.weight, nullptr, columns, delta_.norm.eps, read);
                kernels_.activate(gates, read, columns, Activation::silu, 0,
                                  out + size_t(first + t) * delta_.values() + head * columns);
                tokens[t].value += columns;
            }
        }
    }

    // Writes this head's channels of the convolution's inputs before token `end`.
    void save_history(int end, float* history) const {
        for (int row = 0; row < delta_.taps - 1; ++row)
            for (const Part& part : parts_)
                std::copy_n(input(end - (delta_.taps - 1) + row) + part.first, part.size,
                            history + size_t(row) * delta_.channels() + part.first);
    }

private:
    struct Part {
        int first, size;  // channels
    };

    // A token's row of x. Those before the first are in the history.
    const float* input(int token) const {
        const size_t channels = delta_.channels();
        return token < 0 ? history_ + (delta_.taps - 1 + token) * channels
                         : x_ + token * (channels + delta_.values());
    }

    // Convolves a token's channels into place `place` of the scratch.
    DeltaToken prepare(int token, int place) const {
        const int size = delta_.key_dim;
        float *query = scratch_ + size_t(place) * token_floats(delta_), *next = query;
        for (const Part& part : parts_) {
            // Rows of x lie too far apart for the processor to see the next one coming.
            fetch(input(token + 1) + part.first, part.size);
            const float* inputs[kMostTaps];
            for (int tap = 0; tap < delta_.taps; ++tap)
                inputs[tap] = input(token - (delta_.taps - 1) + tap) + part.first;
            kernels_.delta.convolve(inputs, delta_.convolution + part.first, delta_.channels(),
                                    delta_.taps, part.size, next);
            next += part.size;
        }
        fetch(input(token) + parts_[2].first + delta_.values(), parts_[2].size);  // the gates
        float* key = query + size;
        set_length(query, 1 / std::sqrt(float(size)));
        set_length(key, 1);
        return {query, key, key + size, next, 0, 0, kernels_.delta.inner_product(query, key, size)};
    }

    void set_length(float* x, float length) const {
        const int size = delta_.key_dim;
        const float scale = length / std::sqrt(kernels_.delta.inner_product(x, x, size) + kUnitEps);
        for (int i = 0; i < size; ++i) x[i] *= scale;
    }

    void set_rates(const float* rates, int head, DeltaToken& token) const {
        const float step = softplus(rates[delta_.value_heads + head] + delta_.decay_bias[head]);
        const float log_decay = delta_.decay_scale[head] * step;
        token.decay = log_decay < kLeastLogDecay ? 0 : std::exp(log_decay);
        token.strength = 1 / (1 + std::exp(-rates[head]));
    }

    const Kernels& kernels_;
    const Delta& delta_;
    const int sharing_, first_head_;  // value heads
    const float *x_, *history_;
    float* scratch_;
    const Part parts_[3];  // its queries, keys and values
};

}  // namespace

void recur(Cpu& cpu, const Delta& delta, const float* x, const float* rates, int tokens,
           const float* before, float* after, float* out) {
    const size_t matrices = delta.matrix_floats(), floats = delta.snapshot_floats();
    const std::vector<float> silence(before ? 0 : floats - matrices);
    const float* history = before ? before + matrices : silence.data();
    const size_t room = size_t(kRun) * KeyHead::token_floats(delta);
    float* scratch = cpu.inputs.get(room * cpu.pool.threads());
    cpu.pool.run(delta.key_heads, [&](int index, int thread) {
        const KeyHead head(cpu.kernels, delta, index, x, history, scratch + thread * room);
        for (int first = 0; first < tokens; first += kRun)
            head.run(first, std::min(kRun, tokens - first), rates, first ? after : before, after,
                     out);
        head.save_history(tokens, after + matrices);
    });
    cpu.bytes_read += int64_t(tokens) * floats * sizeof(float);
}

}  // namespace hotcold
