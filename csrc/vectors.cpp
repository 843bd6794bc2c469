// The operators on whole vectors.
#include <algorithm>

#include "operators.h"

namespace hotcold {
namespace {

constexpr int kLeastGates = 1024;  // in a task

}  // namespace

void normalize(Cpu& cpu, const Norm& norm, Values x, int vectors, int tokens, float* out,
               ptrdiff_t out_stride) {
    const Timed timed(cpu, Stage::vectors);
    const int size = vectors * norm.size;
    cpu.pool.run(tokens, [&](int t, int) {
        if (tokens == 1) fetch(x.data, size), fetch(norm.weight, norm.size);
        for (int at = 0; at < size; at += norm.size)
            cpu.kernels.norm(x.data + t * x.stride + at, norm.weight, norm.bias, norm.size,
                             norm.eps, out + t * out_stride + at);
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
