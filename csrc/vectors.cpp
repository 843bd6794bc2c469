// The operators on whole vectors.
#include <algorithm>

#include "operators.h"

namespace hotcold {
namespace {

constexpr int kLeastGates = 1024;  // in a task

}  // namespace

void normalize(Cpu& cpu, const Norm& norm, const float* x, int tokens, float* out) {
    const Timed timed(cpu, Stage::vectors);
    cpu.pool.run(tokens, [&](int t, int) {
        const size_t at = size_t(t) * norm.size;
        if (tokens == 1) fetch(x, norm.size), fetch(norm.weight, norm.size);
        cpu.kernels.norm(x + at, norm.weight, norm.bias, norm.size, norm.eps, out + at);
    });
}

void activate(Cpu& cpu, const Gates& gates, Values gate, Values up, int tokens, float* out) {
    const Timed timed(cpu, Stage::vectors);
    const int share = ceil_div(gates.size, ceil_div(cpu.pool.threads(), std::max(tokens, 1)));
    const int step = std::max(kLeastGates, round_up(share, 16)), parts = ceil_div(gates.size, step);
    cpu.pool.run(tokens * parts, [&](int task, int) {
        const int t = task / parts, first = task % parts * step;
        const auto part = [&](Values x) {
            return x.data ? x.data + t * x.stride + first : nullptr;
        };
        cpu.kernels.activate(part(gate), part(up), std::min(step, gates.size - first),
                             gates.activation, gates.threshold,
                             out + size_t(t) * gates.size + first);
    });
}

}  // namespace hotcold
