#include "delta.h"

namespace hotcold {
namespace {

constexpr float kUnitEps = 1e-6f;

// One task: a key head, and the value heads that share it.
class KeyHead {
public:
    KeyHead(const Kernels& kernels, const Delta& delta, int head, const ConvolutionInputs& inputs,
            float* scratch)
        : kernels_(kernels),
          delta_(delta),
          sharing_(delta.value_heads / delta.key_heads),
          first_head_(head * sharing_),
          inputs_(inputs),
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
        const Activation gating = delta_.sigmoid_gates ? Activation::sigmoid : Activation::silu;
        DeltaToken tokens[kRunTokens];
        for (int t = 0; t < count; ++t) tokens[t] = prepare(first + t, t);
        for (int head = first_head_; head < first_head_ + sharing_; ++head) {
            for (int t = 0; t < count; ++t)
                set_rates(rates + size_t(first + t) * delta_.rates(), head, tokens[t]);
            const size_t at = size_t(head) * rows * columns;
            if (!source) std::fill_n(target + at, size_t(rows) * columns, 0.0f);
            kernels_.delta.rule(tokens, count, rows, columns, (source ? source : target) + at,
                                target + at);
            for (int t = 0; t < count; ++t) {
                const float* gates = inputs_.row(first + t) + delta_.channels() + head * columns;
                float* read = tokens[t].out;
                kernels_.norm(read, delta_.norm.weight, nullptr, columns, delta_.norm.eps, read);
                kernels_.activate(gates, read, columns, gating, 0,
                                  out + size_t(first + t) * delta_.values() + head * columns);
                tokens[t].value += columns;
            }
        }
    }

    // Writes this head's channels of the convolution's inputs before token `end`.
    void save_history(int end, float* history) const {
        for (const Range& part : parts_) inputs_.save_history(end, part, history);
    }

private:
    // Convolves a token's channels into place `place` of the scratch.
    DeltaToken prepare(int token, int place) const {
        const int size = delta_.key_dim;
        float *query = scratch_ + size_t(place) * token_floats(delta_), *next = query;
        for (const Range& part : parts_) {
            inputs_.convolve(token, part, next);
            next += part.size;
        }
        fetch(inputs_.row(token) + parts_[2].first + delta_.values(), parts_[2].size);  // the gates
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
        token.decay = decay_of(delta_.decay_scale[head] * step);
        token.strength = 1 / (1 + rounded::exp(-rates[head]));
    }

    const Kernels& kernels_;
    const Delta& delta_;
    const int sharing_, first_head_;  // value heads
    const ConvolutionInputs& inputs_;
    float* scratch_;
    const Range parts_[3];  // the channels of its queries, keys and values
};

}  // namespace

void recur(Cpu& cpu, const Delta& delta, const float* x, const float* rates, int tokens,
           const float* before, float* after, float* out) {
    const size_t matrices = delta.matrix_floats(), floats = delta.snapshot_floats();
    const ConvolutionInputs inputs(cpu.kernels, delta.convolution,
                                   before ? before + matrices : nullptr, x,
                                   delta.channels() + delta.values());
    const size_t room = size_t(kRunTokens) * KeyHead::token_floats(delta);
    float* scratch = cpu.inputs.get(room * cpu.pool.threads());
    cpu.pool.run(delta.key_heads, [&](int index, int thread) {
        const KeyHead head(cpu.kernels, delta, index, inputs, scratch + thread * room);
        for (int first = 0; first < tokens; first += kRunTokens)
            head.run(first, std::min(kRunTokens, tokens - first), rates, first ? after : before,
                     after, out);
        head.save_history(tokens, after + matrices);
    });
    cpu.bytes_read += int64_t(tokens) * floats * sizeof(float);
}

}  // namespace hotcold
