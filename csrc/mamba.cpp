// A model may have one group only, so a task is a few heads. What a group's heads share has a round
// of the pool before them, for the keys and queries, and one after them, for the norm.
#include "mamba.h"

namespace hotcold {
namespace {

// In a task. Their channels lie together, and one head's alone would be a slow, scattered read.
constexpr int kMostHeads = 8;
// A cell that nothing is added to would decay until it is subnormal, which is slow on Intel, and
// rounding would hold it there. So keys and values have this magnitude at least.
constexpr float kLeastInput = 1e-15f;

void keep_from_zero(float* x, int size) {
    for (int i = 0; i < size; ++i) x[i] = std::abs(x[i]) < kLeastInput ? kLeastInput : x[i];
}

class Scan {
public:
    Scan(Cpu& cpu, const Mamba& mamba, const ConvolutionInputs& inputs, const float* rates,
         int tokens, float* out)
        : kernels_(cpu.kernels),
          mamba_(mamba),
          inputs_(inputs),
          rates_(rates),
          tokens_(tokens),
          out_(out),
          keys_and_queries_(cpu.peaks.get(size_t(tokens) * 2 * mamba.keys())),
          run_floats_(size_t(kRunTokens) * 2 * kMostHeads * mamba.head_dim),
          runs_(cpu.inputs.get(run_floats_ * cpu.pool.threads())) {}

    void convolve_groups(int token) const {
        const int size = mamba_.state_size;
        for (int group = 0; group < mamba_.groups; ++group) {
            const int first = mamba_.values() + group * size;
            float* key = key_and_query(group, token);
            inputs_.convolve(token, {first, size}, key);
            inputs_.convolve(token, {first + mamba_.keys(), size}, key + size);
            keep_from_zero(key, size);
        }
    }

    // `source` and `target` are all heads' matrices. A null source stands for zeros.
    void run(Range heads, Range tokens, int thread, const float* source, float* target) const {
        const int rows = mamba_.state_size, columns = mamba_.head_dim;
        const Range channels = {heads.first * columns, heads.size * columns};
        const auto values = [&](int t) {
            return runs_ + thread * run_floats_ + t * 2 * channels.size;
        };
        const auto sums = [&](int t) { return values(t) + channels.size; };
        for (int t = 0; t < tokens.size; ++t)
            inputs_.convolve(tokens.first + t, channels, values(t));
        for (int head = heads.first; head < heads.end(); ++head) {
            const int own = (head - heads.first) * columns;
            MambaToken prepared[kRunTokens];
            for (int t = 0; t < tokens.size; ++t)
                prepared[t] = prepare(head, tokens.first + t, values(t) + own, sums(t) + own);
            const size_t at = size_t(head) * rows * columns;
            if (!source) std::fill_n(target + at, size_t(rows) * columns, 0.0f);
            kernels_.mamba_scan(prepared, tokens.size, rows, columns,
                                (source ? source : target) + at, target + at);
        }
        for (int t = 0; t < tokens.size; ++t)
            kernels_.activate(gates(tokens.first + t) + channels.first, sums(t), channels.size,
                              Activation::silu, 0, output(tokens.first + t) + channels.first);
    }

    void normalize_groups(int token) const {
        const int size = mamba_.values() / mamba_.groups;
        for (int first = 0; first < mamba_.values(); first += size) {
            float* values = output(token) + first;
            kernels_.norm(values, mamba_.norm + first, nullptr, size, mamba_.eps, values);
        }
    }

private:
    // A group's tokens lie together, since a head reads them one after another.
    float* key_and_query(int group, int token) const {
        return keys_and_queries_ + (size_t(group) * tokens_ + token) * 2 * mamba_.state_size;
    }
    const float* gates(int token) const { return inputs_.row(token) + mamba_.channels(); }
    float* output(int token) const { return out_ + size_t(token) * mamba_.values(); }

    // Multiplies the head's convolved values by its step, and starts `out` with the skip's share.
    MambaToken prepare(int head, int token, float* value, float* out) const {
        const int size = mamba_.head_dim;
        const float rate = rates_[size_t(token) * mamba_.heads + head] + mamba_.step_bias[head];
        const float step = std::clamp(softplus(rate), mamba_.least_step, mamba_.most_step);
        const float skip = mamba_.skip[head];
        for (int i = 0; i < size; ++i) out[i] = value[i] * skip, value[i] *= step;
        keep_from_zero(value, size);
        fetch(gates(token) + head * size, size), fetch(output(token) + head * size, size);
        const float* key = key_and_query(head / (mamba_.heads / mamba_.groups), token);
        return {key + mamba_.state_size, key, value, out,
                decay_of(mamba_.decay_scale[head] * step)};
    }

    const Kernels& kernels_;
    const Mamba& mamba_;
    const ConvolutionInputs& inputs_;
    const float* const rates_;
    const int tokens_;
    float* const out_;
    float* const keys_and_queries_;  // (groups, tokens, 2, state_size)
    const size_t run_floats_;
    float* const runs_;  // (threads, kRunTokens, 2, a task's channels)
};

}  // namespace

void recur(Cpu& cpu, const Mamba& mamba, const float* x, const float* rates, int tokens,
           const float* before, float* after, float* out) {
    const size_t matrices = mamba.matrix_floats();
    const ConvolutionInputs inputs(cpu.kernels, mamba.convolution,
                                   before ? before + matrices : nullptr, x,
                                   mamba.channels() + mamba.values());
    const Scan scan(cpu, mamba, inputs, rates, tokens, out);
    cpu.pool.run(tokens, [&](int token, int) { scan.convolve_groups(token); });
    const int each = std::clamp(mamba.heads / (4 * cpu.pool.threads()), 1, kMostHeads);
    cpu.pool.run(ceil_div(mamba.heads, each), [&](int task, int thread) {
        const Range heads = {task * each, std::min(each, mamba.heads - task * each)};
        for (int first = 0; first < tokens; first += kRunTokens)
            scan.run(heads, {first, std::min(kRunTokens, tokens - first)}, thread,
                     first ? after : before, after);
    });
    cpu.pool.run(tokens, [&](int token, int) { scan.normalize_groups(token); });
    inputs.save_history(tokens, {0, mamba.channels()}, after + matrices);
    cpu.bytes_read += int64_t(tokens) * mamba.snapshot_floats() * sizeof(float);
}

}  // namespace hotcold
